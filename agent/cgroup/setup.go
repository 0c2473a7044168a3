package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
	"keelson/internal/writes"
)

// Setup creates or updates kubepods and the QoS cgroups, and enforces the reservations.
func (t *Tree) Setup() error {
	if !t.options.PerQOS {
		return nil
	}
	t.releaseChanged = t.options.MemoryQoS.Gates.Changed()
	for _, class := range qosClasses() {
		if err := t.create(t.qosCgroup(class), resourceConfig{}); err != nil {
			return err
		}
	}
	if err := t.enableControllers(); err != nil {
		return err
	}
	if t.mounts.byController["hugetlb"] != "" {
		var err error
		if t.hugeTLB, err = hugeTLBFiles(t.dir("hugetlb", t.kubepods)); err != nil {
			return fmt.Errorf("find the sizes of huge pages: %w", err)
		}
	}
	inUse, err := t.enforceNodeAllocatable()
	if err != nil {
		return err
	} else if inUse != nil {
		t.retry.Send()
	}
	// An earlier run may have had qosReserved or memoryReservationPolicy set.
	burstable, bestEffort := resourceConfig{}, resourceConfig{shares: minShares}
	if t.options.QOSReservedPercent == nil {
		burstable.memory, bestEffort.memory = unlimited, unlimited
	}
	if !t.options.MemoryQoS.Tiered {
		burstable.memoryLow = unprotected
	}
	if err := t.update(t.qosCgroup(v1.PodQOSBurstable), burstable); err != nil {
		return err
	}
	return t.update(t.qosCgroup(v1.PodQOSBestEffort), bestEffort)
}

// enforceNodeAllocatable limits kubepods and the reserved cgroups. inUse reports the limits that
// cgroup v1 refuses for now, because the usage is above them.
func (t *Tree) enforceNodeAllocatable() (inUse, _ error) {
	node := nodeConfig(t.options)
	if t.mounts.byController["pids"] == "" {
		node.pids = 0
	}
	errs := []error{t.update(t.kubepods, node)}
	for _, r := range t.options.Reservations {
		errs = append(errs, t.enforceReservation(r))
	}
	for _, err := range errs {
		if err != nil && !errors.Is(err, errInUse) {
			return nil, err
		}
	}
	return errors.Join(errs...), nil
}

// Run retries the limits of kubepods, the QoS cgroups and the reserved cgroups until the kernel accepts them.
// It also sets them again when the release changes.
func (t *Tree) Run(ctx context.Context) error {
	for {
		select {
		case <-t.retry:
		case <-t.releaseChanged:
			t.releaseChanged = t.options.MemoryQoS.Gates.Changed()
		case <-ctx.Done():
			return nil
		}
		for backoff := wake.Backoff(time.Second, time.Minute); ; {
			inUse, err := t.enforceNodeAllocatable()
			err = errors.Join(inUse, err, t.syncQOS())
			writes.Report(ctx, writes.Write{Target: writes.Kernel, Kind: "node cgroups"}, err)
			if err == nil || !wake.Sleep(ctx, backoff.Step(), nil) {
				break
			}
		}
	}
}

// enableControllers writes cgroup.subtree_control in each ancestor of the pods' cgroups, as cgroup v2 requires.
func (t *Tree) enableControllers() error {
	if !t.mounts.v2 {
		return nil
	}
	var parents []cgroupName
	for i := range len(t.kubepods) + 1 {
		parents = append(parents, t.kubepods[:i])
	}
	parents = append(parents, t.qosCgroup(v1.PodQOSBurstable), t.qosCgroup(v1.PodQOSBestEffort))
	for _, controller := range t.mounts.limited() {
		for _, parent := range parents {
			if err := t.kernel.Write(filepath.Join(t.dir(controller, parent), "cgroup.subtree_control"), "+"+controller); err != nil {
				return fmt.Errorf("enable the %s controller below cgroup %s: %w", controller, t.path(parent), err)
			}
		}
	}
	return nil
}

// A Reservation limits kubeReservedCgroup or systemReservedCgroup to the resources reserved for it.
type Reservation struct {
	// Field is the configuration field that names the cgroup, for error messages.
	Field, Cgroup string
	Amounts       v1.ResourceList
}

// enforceReservation limits a cgroup that the operator has made.
func (t *Tree) enforceReservation(r Reservation) error {
	n, err := parseRoot(r.Cgroup, t.systemd != nil)
	if err != nil || len(n) == 0 {
		return fmt.Errorf("%s: %q must be a cgroup below the root, with no . or .. in its path", r.Field, r.Cgroup)
	}
	pids := r.Amounts[ResourcePIDs]
	config := resourceConfig{memory: r.Amounts.Memory().Value(), pids: pids.Value()}
	if cpu, ok := r.Amounts[v1.ResourceCPU]; ok {
		config.shares = shares(cpu.MilliValue())
	}
	if t.options.MemoryQoS.On() {
		config.memoryMin = config.memory
	}
	switch err := t.update(n, config); {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s: the cgroup must exist, with a controller for each reserved resource: %w", r.Field, err)
	case err != nil:
		return fmt.Errorf("%s: %w", r.Field, err)
	}
	return nil
}

// Join moves this process to the cgroup of kubeletCgroups, which is a plain path under either driver.
// On cgroup v1 it stays where it is in systemd's hierarchy, so that its unit still tracks it.
func (t *Tree) Join(path string) error {
	n, err := parseRoot(path, false)
	if path = n.path(false); err != nil || strings.HasPrefix(path+"/", t.path(t.kubepods)+"/") {
		return errors.New("kubeletCgroups: the cgroup must be outside those of the pods, with no . or .. in its path")
	}
	mounts, err := findHierarchies(t.mount)
	if err != nil {
		return fmt.Errorf("kubeletCgroups: %w", err)
	}
	for _, controller := range mounts.mounted("cpu", "cpuacct", "memory", "pids") {
		dir := filepath.Join(mounts.byController[controller], path)
		if err = t.kernel.Mkdir(dir); err == nil {
			err = t.kernel.Write(filepath.Join(dir, "cgroup.procs"), strconv.Itoa(os.Getpid()))
		}
		if err != nil {
			return fmt.Errorf("kubeletCgroups: move to %s: %w", dir, err)
		}
	}
	return nil
}
