package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// A name is the way from the root to a cgroup, in words that no driver has spelled yet.
type name []string

func (n name) child(word string) name { return append(slices.Clip(n), word) }

// parseRoot reads the cgroupRoot setting, which may also be the path of a slice.
func parseRoot(root string, systemd bool) (name, error) {
	words := strings.FieldsFunc(root, func(r rune) bool { return r == '/' })
	if slices.Contains(words, "..") || slices.Contains(words, ".") {
		return nil, fmt.Errorf("cgroupRoot %q must not contain . or .. as a folder", root)
	}
	if systemd && len(words) > 0 {
		if n, ok := sliceName(words[len(words)-1]); ok {
			return n, nil
		}
	}
	return words, nil
}

// path returns a cgroup's place in a hierarchy: /a/b, or /a.slice/a-b.slice under systemd.
func (n name) path(systemd bool) string {
	if !systemd || len(n) == 0 {
		return "/" + strings.Join(n, "/")
	}
	var path strings.Builder
	for i := range n {
		path.WriteString("/" + n[:i+1].slice())
	}
	return path.String()
}

// slice returns the name of the systemd unit. A dash there means "child of", so
// a dash inside a word becomes an underscore.
func (n name) slice() string {
	words := make([]string, len(n))
	for i, word := range n {
		words[i] = strings.ReplaceAll(word, "-", "_")
	}
	return strings.Join(words, "-") + ".slice"
}

// sliceName is the reverse of name.slice.
func sliceName(unit string) (name, bool) {
	stem, ok := strings.CutSuffix(unit, ".slice")
	words := strings.Split(stem, "-")
	for i, word := range words {
		words[i] = strings.ReplaceAll(word, "_", "-")
	}
	return words, ok
}

// podUID returns the UID of the pod that a folder belongs to, if any.
func podUID(folder string, systemd bool) (types.UID, bool) {
	if systemd {
		n, ok := sliceName(folder)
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

// isFolderName reports whether a container's ID leads to a cgroup below its pod's, and nowhere else.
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
