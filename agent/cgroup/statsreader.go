package cgroup

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

// A StatsReader finds cgroups and reads their usage and limits. It names a cgroup by its path
// within a hierarchy, such as /kubepods/burstable.
type StatsReader struct {
	mounts hierarchies
	proc   string
}

// NewStatsReader finds the hierarchies of the machine whose files are under root.
func NewStatsReader(root string) (*StatsReader, error) {
	mounts, err := findHierarchies(filepath.Join(root, mountPoint))
	return &StatsReader{mounts, filepath.Join(root, "proc")}, err
}

// MemoryDir returns the folder of a cgroup's memory controller.
func (s *StatsReader) MemoryDir(cgroup string) string {
	return filepath.Join(s.mounts.byController["memory"], cgroup)
}

// Container returns the cgroup of a container or sandbox, or "" if it has none
// on this machine. parent is its pod's cgroup, or "" if the runtime placed it.
func (s *StatsReader) Container(parent, id string) string {
	parents := []string{parent}
	if parent == "" {
		parents = []string{"/k8s.io", "/system.slice", "/crio", "/"}
	}
	for _, parent := range parents {
		if dir, found := containerDir(s.MemoryDir(parent), id); found {
			return path.Join(parent, filepath.Base(dir))
		}
	}
	return ""
}

// Self returns the cgroup of this process.
func (s *StatsReader) Self() (string, error) {
	file := filepath.Join(s.proc, "self/cgroup")
	text, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) == 3 && (s.mounts.v2 && fields[1] == "" || slices.Contains(strings.Split(fields[1], ","), "memory")) {
			return fields[2], nil
		}
	}
	return "", fmt.Errorf("%s names no memory cgroup", file)
}
