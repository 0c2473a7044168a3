package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
)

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
