package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
)

// errInUse marks a limit that cgroup v1 refuses for now: a CPU quota below a child cgroup's, or a
// memory limit below the usage.
var errInUse = errors.New("lower than what is in use")

// Ensure creates a pod's cgroup or updates its limits. It does no I/O if they are already applied.
// A limit that the kernel cannot lower yet is an error, but the other limits are still set.
func (t *Tree) Ensure(pod *v1.Pod) error {
	if !t.options.PerQOS {
		return nil
	}
	if err := checkUID(pod.UID); err != nil {
		return err
	}
	want, requested := podConfig(pod, t.options)
	if t.systemd != nil {
		want = roundQuota(want)
	}
	t.mu.Lock()
	current := t.applied[pod.UID].equal(want)
	if !current {
		delete(t.applied, pod.UID)
	}
	t.setRequests(pod.UID, requested)
	t.mu.Unlock()

	if !current {
		n := t.cgroupOf(pod)
		if err := t.create(n, want); err != nil {
			return err
		}
		if err := t.write(n, want); err != nil {
			return err
		}
		t.mu.Lock()
		t.applied[pod.UID] = want
		t.mu.Unlock()
	}
	_ = t.syncQOS()
	return nil
}

// create makes a cgroup in the hierarchies that Keelson sets limits in. The runtime makes it in the others.
func (t *Tree) create(n cgroupName, config resourceConfig) error {
	if t.systemd != nil {
		if err := t.systemd.Start(n.slice(), append(accounting(t.mounts.v2), properties(config, t.mounts.v2)...)); err != nil {
			return fmt.Errorf("start %s: %w", n.slice(), err)
		}
	}
	for _, dir := range t.dirs(n) {
		if err := t.kernel.Mkdir(dir); err != nil {
			return fmt.Errorf("create cgroup: %w", err)
		}
	}
	return nil
}

// update changes the limits of a cgroup that exists.
func (t *Tree) update(n cgroupName, config resourceConfig) error {
	if t.systemd != nil {
		if err := t.systemd.Set(n.slice(), properties(config, t.mounts.v2)); err != nil {
			return fmt.Errorf("set the limits of %s: %w", n.slice(), err)
		}
	}
	return t.write(n, config)
}

// write sets the control files. It returns errInUse only after it has set all the other files.
func (t *Tree) write(n cgroupName, config resourceConfig) error {
	var refused error
	for _, s := range settings(config, t.mounts.v2, t.hugeTLB) {
		err := t.kernel.Write(filepath.Join(t.dir(s.controller, n), s.file), s.value)
		switch {
		case err == nil:
		case errors.Is(err, unix.EBUSY), errors.Is(err, unix.EINVAL) && s.file == "cpu.cfs_quota_us" && len(children(t.dir("cpu", n))) > 0:
			refused = fmt.Errorf("set %s of cgroup %s to %s: %w", s.file, t.path(n), s.value, errInUse)
		default:
			return fmt.Errorf("set %s of cgroup %s to %s: %w", s.file, t.path(n), s.value, err)
		}
	}
	return refused
}

// Lost reports whether something else has removed a pod's cgroup, which is possible while it has no
// process. The next Ensure then creates it again. The runtime would create it too, but without limits.
func (t *Tree) Lost(pod *v1.Pod) bool {
	for _, dir := range t.dirs(t.cgroupOf(pod)) {
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			t.mu.Lock()
			delete(t.applied, pod.UID)
			t.mu.Unlock()
			return true
		}
	}
	return false
}
