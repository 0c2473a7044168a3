package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// A cgroupName is the components of a cgroup's path from the root, independent of the cgroup driver.
type cgroupName []string

func (n cgroupName) child(part string) cgroupName { return append(slices.Clip(n), part) }

// parseRoot reads the cgroupRoot setting, which may also be the path of a slice.
func parseRoot(root string, systemd bool) (cgroupName, error) {
	parts := strings.FieldsFunc(root, func(r rune) bool { return r == '/' })
	if slices.Contains(parts, "..") || slices.Contains(parts, ".") {
		return nil, fmt.Errorf("cgroupRoot %q must not contain . or .. as a folder", root)
	}
	if systemd && len(parts) > 0 {
		if n, ok := parseSlice(parts[len(parts)-1]); ok {
			return n, nil
		}
	}
	return parts, nil
}

// path returns a cgroup's path within a hierarchy: /a/b, or /a.slice/a-b.slice under systemd.
func (n cgroupName) path(systemd bool) string {
	if !systemd || len(n) == 0 {
		return "/" + strings.Join(n, "/")
	}
	var path strings.Builder
	for i := range n {
		path.WriteString("/" + n[:i+1].slice())
	}
	return path.String()
}

// slice returns the name of the systemd unit. A dash there separates parent from child, so a dash
// inside a component becomes an underscore.
func (n cgroupName) slice() string {
	escaped := strings.ReplaceAll(strings.Join(n, "/"), "-", "_")
	return strings.ReplaceAll(escaped, "/", "-") + ".slice"
}

// parseSlice is the reverse of cgroupName.slice.
func parseSlice(unit string) (cgroupName, bool) {
	stem, ok := strings.CutSuffix(unit, ".slice")
	escaped := strings.ReplaceAll(stem, "-", "/")
	return strings.Split(strings.ReplaceAll(escaped, "_", "-"), "/"), ok
}

// podUID returns the UID of the pod that a folder belongs to, if any.
func podUID(folder string, systemd bool) (types.UID, bool) {
	if systemd {
		n, ok := parseSlice(folder)
		if !ok {
			return "", false
		}
		folder = n[len(n)-1]
	}
	uid, ok := strings.CutPrefix(folder, "pod")
	return types.UID(uid), ok && uid != ""
}

func checkUID(uid types.UID) error {
	if uid == "" || strings.ContainsRune(string(uid), '/') {
		return fmt.Errorf("pod UID %q cannot name a cgroup", uid)
	}
	return nil
}

// isFolderName reports whether a container ID is safe to use as one component of a path.
func isFolderName(id string) bool { return id != "" && id[0] != '.' && !strings.ContainsRune(id, '/') }

// containerDir finds a container's cgroup in its pod's, as containerd or CRI-O names it under either driver.
func containerDir(podDir, id string) (string, bool) {
	if !isFolderName(id) {
		return "", false
	}
	for _, folder := range []string{id, "cri-containerd-" + id + ".scope", "crio-" + id, "crio-" + id + ".scope"} {
		dir := filepath.Join(podDir, folder)
		if info, err := os.Stat(dir); err == nil && info.IsDir() {
			return dir, true
		}
	}
	return "", false
}
