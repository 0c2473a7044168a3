package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// errInUse marks a limit that cgroup v1 refuses because of what is below it: a
// quota under a container's, or a memory limit under the usage.
var errInUse = errors.New("lower than what is in use")

// Ensure creates a pod's cgroup, or brings its limits up to date. It does no I/O
// if they are. A limit that the kernel cannot lower yet is an error, but the
// others are set all the same.
func (t *Tree) Ensure(pod *v1.Pod) error {
	if !t.options.PerQOS {
		return nil
	}
	if err := checkUID(pod.UID); err != nil {
		return err
	}
	class := podspec.QOS(pod)
	want, asks := podLimits(pod, t.options)
	if t.systemd != nil {
		want = wholePercent(want)
	}
	t.mu.Lock()
	have, known := t.applied[pod.UID]
	current := known && have.equal(want)
	if !current {
		delete(t.applied, pod.UID)
	}
	t.demands.set(pod.UID, asks)
	t.mu.Unlock()

	if !current {
		n := t.nameOf(class, pod.UID)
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
	_ = t.balance()
	return nil
}

// create makes a cgroup in the hierarchies where it can have limits. The runtime makes it in the others.
func (t *Tree) create(n name, l limits) error {
	if t.systemd != nil {
		if err := t.systemd.Start(n.slice(), append(accounting(t.mounts.v2), properties(l, t.mounts.v2)...)); err != nil {
			return fmt.Errorf("start %s: %w", n.slice(), err)
		}
	}
	var dirs []string
	for _, controller := range []string{"cpu", "memory", "pids", "hugetlb"} {
		if dir := t.dir(controller, n); t.mounts.byController[controller] != "" && !slices.Contains(dirs, dir) {
			dirs = append(dirs, dir)
		}
	}
	for _, dir := range dirs {
		if err := t.kernel.Mkdir(dir); err != nil {
			return fmt.Errorf("create cgroup: %w", err)
		}
	}
	return nil
}

// update changes the limits of a cgroup that exists.
func (t *Tree) update(n name, l limits) error {
	if t.systemd != nil {
		if err := t.systemd.Set(n.slice(), properties(l, t.mounts.v2)); err != nil {
			return fmt.Errorf("set the limits of %s: %w", n.slice(), err)
		}
	}
	return t.write(n, l)
}

// write sets the control files. It returns errInUse only after it has set all the others.
func (t *Tree) write(n name, l limits) error {
	var refused error
	for _, s := range settings(l, t.mounts.v2, t.sizes) {
		err := t.kernel.Write(filepath.Join(t.dir(s.controller, n), s.file), s.value)
		switch {
		case err == nil:
		case errors.Is(err, unix.EBUSY), errors.Is(err, unix.EINVAL) && s.file == "cpu.cfs_quota_us" && hasChildren(t.dir("cpu", n)):
			refused = fmt.Errorf("set %s of cgroup %s to %s: %w", s.file, t.path(n), s.value, errInUse)
		default:
			return fmt.Errorf("set %s of cgroup %s to %s: %w", s.file, t.path(n), s.value, err)
		}
	}
	return refused
}

func hasChildren(dir string) bool {
	entries, _ := os.ReadDir(dir) // an unreadable cgroup counts as having none
	return slices.ContainsFunc(entries, os.DirEntry.IsDir)
}
