package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	cgroupRecord = "cgroups"
	cgroupMount  = "/sys/fs/cgroup"

	// Leaf is the child cgroup that holds the processes of the hub or of a node, since cgroup v2 allows none in a
	// cgroup that delegates controllers.
	Leaf = "system"
)

// A Hierarchy is one cgroup tree.
type Hierarchy struct {
	Mount       string // where it is mounted
	Controllers string // as in /proc/self/cgroup; empty for cgroup v2
	Own         string // the calling process's cgroup in it
}

// Hierarchies lists the cgroup trees that the calling process belongs to.
func Hierarchies() ([]Hierarchy, error) {
	table, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	return parseHierarchies(string(table)), nil
}

func parseHierarchies(table string) []Hierarchy {
	lines := strings.Split(strings.TrimSpace(table), "\n")
	var all []Hierarchy
	for _, line := range lines {
		fields := strings.SplitN(line, ":", 3)
		if len(fields) != 3 {
			continue
		}
		folder := strings.TrimPrefix(fields[1], "name=")
		if folder == "" && len(lines) > 1 {
			folder = "unified"
		}
		all = append(all, Hierarchy{filepath.Join(cgroupMount, folder), fields[1], fields[2]})
	}
	return all
}

// CreateCgroups makes the cgroups of the hub or node whose folder is home.
func CreateCgroups(home string) error {
	hierarchies, err := Hierarchies()
	if err != nil {
		return err
	}
	name := "keelson-lab." + filepath.Base(filepath.Dir(home)) + "." + filepath.Base(home)
	var dirs []string
	for _, h := range hierarchies {
		// Nesting keeps the caller's limits on the lab. With v2 alone, the caller's cgroup holds
		// processes and so cannot hand controllers down.
		if h.Mount == cgroupMount {
			h.Own = "/"
		}
		dirs = append(dirs, filepath.Join(h.Mount, h.Own, name))
	}
	// Recorded first, so that Destroy finds them whenever this process dies.
	if err := os.WriteFile(filepath.Join(home, cgroupRecord), []byte(strings.Join(dirs, "\n")), 0o644); err != nil {
		return err
	}
	for _, dir := range dirs {
		if err := errors.Join(createCgroup(dir), createCgroup(filepath.Join(dir, Leaf))); err != nil {
			return fmt.Errorf("the lab needs to create cgroups: %s", strings.ReplaceAll(err.Error(), "\n", "; "))
		}
	}
	return nil
}

func createCgroup(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	// A v1 cpuset starts empty, and admits no process until it is filled.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		if _, err := os.Stat(filepath.Join(dir, "cpuset.effective_cpus")); err != nil {
			break
		}
		value, err := os.ReadFile(filepath.Join(dir, "..", file))
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, file), value, 0); err != nil {
			return err
		}
	}
	return nil
}

// Cgroups returns the cgroup folders of the hub or node in home, one for each hierarchy.
func Cgroups(home string) ([]string, error) {
	record, err := os.ReadFile(filepath.Join(home, cgroupRecord))
	if err != nil || len(record) == 0 {
		return nil, err
	}
	return strings.Split(string(record), "\n"), nil
}

// Join moves the calling process into the child cgroup of each of dirs.
func Join(dirs []string, child string) error {
	for _, dir := range dirs {
		if err := os.WriteFile(filepath.Join(dir, child, "cgroup.procs"), []byte("0"), 0); err != nil {
			return err
		}
	}
	return nil
}

// removeCgroups kills what runs in the trees, and removes them.
func removeCgroups(trees []string) error {
	for deadline := time.Now().Add(2 * time.Minute); ; time.Sleep(50 * time.Millisecond) {
		var last error
		for _, tree := range trees {
			var dirs []string
			_ = filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
				if err == nil && entry.IsDir() {
					dirs = append(dirs, path)
				}
				return nil // cgroups vanish while their owners exit
			})
			for _, dir := range slices.Backward(dirs) {
				killMembers(dir)
				if err := os.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
					last = err
				}
			}
		}
		if last == nil || time.Now().After(deadline) {
			return last
		}
	}
}

// killMembers ignores errors: a survivor shows as a cgroup that cannot be removed.
func killMembers(dir string) {
	members, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for _, member := range strings.Fields(string(members)) {
		if pid, err := strconv.Atoi(member); err == nil && pid > 1 {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
	}
	if freezer, err := os.OpenFile(filepath.Join(dir, "freezer.state"), os.O_WRONLY, 0); err == nil {
		_, _ = freezer.WriteString("THAWED")
		_ = freezer.Close()
	}
}
