package cgroup

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
)

// Setup makes kubepods and its tiers, or brings them up to date, and enforces the reservations.
func (t *Tree) Setup() error {
	if !t.options.PerQOS {
		return nil
	}
	for _, class := range classes() {
		if err := t.create(t.tierOf(class), limits{}); err != nil {
			return err
		}
	}
	node := nodeLimits(t.options)
	if t.mounts.byController["pids"] == "" {
		node.pids = 0
	}
	if err := t.delegate(); err != nil {
		return err
	}
	if t.mounts.byController["hugetlb"] != "" {
		var err error
		if t.sizes, err = pageSizes(t.dir("hugetlb", t.kubepods)); err != nil {
			return fmt.Errorf("find the sizes of huge pages: %w", err)
		}
	}
	if err := t.update(t.kubepods, node); errors.Is(err, errInUse) {
		slog.Warn("Pods use more than the node now allows them, so the old limit stays until the next start", "err", err)
	} else if err != nil {
		return err
	}
	for _, r := range t.options.Reservations {
		if err := t.enforce(r); err != nil {
			return err
		}
	}
	bestEffort := limits{shares: minShares}
	if t.options.QOSReservedPercent == nil { // an earlier start may have had it
		bestEffort.memory = unlimited
		if err := t.update(t.tierOf(v1.PodQOSBurstable), limits{memory: unlimited}); err != nil {
			return err
		}
	}
	return t.update(t.tierOf(v1.PodQOSBestEffort), bestEffort)
}

// delegate hands the controllers down to the pods' cgroups, as cgroup v2 requires.
func (t *Tree) delegate() error {
	if !t.mounts.v2 {
		return nil
	}
	var parents []name
	for i := range len(t.kubepods) + 1 {
		parents = append(parents, t.kubepods[:i])
	}
	parents = append(parents, t.tierOf(v1.PodQOSBurstable), t.tierOf(v1.PodQOSBestEffort))
	for _, controller := range []string{"cpu", "memory", "pids", "hugetlb"} {
		if t.mounts.byController[controller] == "" {
			continue
		}
		for _, parent := range parents {
			if err := t.kernel.Write(filepath.Join(t.dir(controller, parent), "cgroup.subtree_control"), "+"+controller); err != nil {
				return fmt.Errorf("enable the %s controller below cgroup %s: %w", controller, t.path(parent), err)
			}
		}
	}
	return nil
}
