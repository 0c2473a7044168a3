package cgroup

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// A Meter finds cgroups and reads what they use. It changes nothing. It names a
// cgroup by its path within a hierarchy, such as /kubepods/burstable.
type Meter struct {
	mounts hierarchies
	proc   string
}

// NewMeter finds the hierarchies of the machine whose files are under root.
func NewMeter(root string) (*Meter, error) {
	mounts, err := findHierarchies(filepath.Join(root, mountPoint))
	return &Meter{mounts, filepath.Join(root, "proc")}, err
}

// MemoryDir returns the folder of a cgroup's memory controller.
func (m *Meter) MemoryDir(cgroup string) string {
	return filepath.Join(m.mounts.byController["memory"], cgroup)
}

// Container returns the cgroup of a container or sandbox, or "" if it has none
// on this machine. parent is its pod's cgroup, or "" if the runtime placed it.
func (m *Meter) Container(parent, id string) string {
	parents := []string{parent}
	if parent == "" {
		parents = []string{"/k8s.io", "/system.slice", "/crio", "/"}
	}
	for _, parent := range parents {
		if dir, found := containerDir(m.MemoryDir(parent), id); found {
			return path.Join(parent, filepath.Base(dir))
		}
	}
	return ""
}

// Own returns the cgroup of this process.
func (m *Meter) Own() (string, error) {
	file := filepath.Join(m.proc, "self/cgroup")
	text, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && (m.mounts.v2 && fields[1] == "" || slices.Contains(strings.Split(fields[1], ","), "memory")) {
			return fields[2], nil
		}
	}
	return "", fmt.Errorf("%s names no memory cgroup", file)
}

// Tiers returns the cgroup of all pods and then those of the lower classes, or
// nothing if pods have no cgroups of their own.
func (t *Tree) Tiers() []string {
	if !t.options.PerQOS {
		return nil
	}
	return []string{t.path(t.kubepods), t.path(t.tierOf(v1.PodQOSBurstable)), t.path(t.tierOf(v1.PodQOSBestEffort))}
}
