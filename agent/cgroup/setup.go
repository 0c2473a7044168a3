package cgroup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
	"keelson/internal/writes"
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
	if err := t.delegate(); err != nil {
		return err
	}
	if t.mounts.byController["hugetlb"] != "" {
		var err error
		if t.sizes, err = pageSizes(t.dir("hugetlb", t.kubepods)); err != nil {
			return fmt.Errorf("find the sizes of huge pages: %w", err)
		}
	}
	inUse, err := t.limitNode()
	if err != nil {
		return err
	} else if inUse != nil {
		t.refused.Send()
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

// limitNode limits all pods together, and the machine's daemons. inUse has the
// limits that cgroup v1 refuses for now, because more than that is in use.
func (t *Tree) limitNode() (inUse, _ error) {
	node := nodeLimits(t.options)
	if t.mounts.byController["pids"] == "" {
		node.pids = 0
	}
	outcomes := []error{t.update(t.kubepods, node)}
	for _, r := range t.options.Reservations {
		outcomes = append(outcomes, t.enforce(r))
	}
	for _, err := range outcomes {
		if err != nil && !errors.Is(err, errInUse) {
			return nil, err
		}
	}
	return errors.Join(outcomes...), nil
}

// Run writes again, until the kernel takes them, the limits above the pods that it has refused.
func (t *Tree) Run(ctx context.Context) error {
	for {
		select {
		case <-t.refused:
		case <-ctx.Done():
			return nil
		}
		for pause := (wait.Backoff{Duration: time.Second, Factor: 2, Steps: math.MaxInt, Cap: time.Minute}); ; {
			inUse, err := t.limitNode()
			err = errors.Join(inUse, err, t.balance())
			writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "node cgroups"}, err)
			if err == nil || !wake.Sleep(ctx, pause.Step(), nil) {
				break
			}
		}
	}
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
