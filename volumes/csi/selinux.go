package csi

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
	"keelson/volumes/internal/disk"
)

// FileContext returns the SELinux context that the policy in dir gives to containers' files.
func FileContext(dir string) string {
	policy := setting(filepath.Join(dir, "config"), "SELINUXTYPE")
	return cmp.Or(setting(filepath.Join(dir, policy, "contexts", "lxc_contexts"), "file"), "system_u:object_r:container_file_t:s0")
}

// setting returns the value of a key in a key=value file, or "" if the file or the key is missing.
func setting(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if name, value, _ := strings.Cut(line, "="); strings.TrimSpace(name) == key {
			return strings.Trim(strings.TrimSpace(value), `"`)
		}
	}
	return ""
}

// seLinuxLabel returns the SELinux context to mount the volume with, or "". It saves the runtime from relabelling
// each file. Only a ReadWriteOncePod volume gets one, because all pods of a volume share the context.
func (r Request) seLinuxLabel(settings storagev1.CSIDriverSpec, fileContext string) (string, error) {
	base := strings.SplitN(fileContext, ":", 4)
	if len(base) < 3 || !ptr.Deref(settings.SELinuxMount, false) || !r.isReadWriteOncePod() || r.podMount().block ||
		ptr.Deref(r.security().SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive {
		return "", nil
	}
	var labels []string
	for c := range podspec.Containers(r.Pod) {
		options := r.security().SELinuxOptions
		if c.SecurityContext != nil {
			options = cmp.Or(c.SecurityContext.SELinuxOptions, options)
		}
		if options != nil && options.Level != "" && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == r.Volume.Name }) {
			labels = append(labels, strings.Join([]string{cmp.Or(options.User, base[0]), base[1], base[2], options.Level}, ":"))
		}
	}
	switch labels = slices.Compact(labels); {
	case len(labels) == 0:
		return "", nil
	case len(labels) > 1:
		return "", fmt.Errorf("it is used with conflicting SELinux labels: %q", labels)
	case strings.ContainsAny(labels[0], "\"\\"):
		return "", fmt.Errorf("%q is not an SELinux label", labels[0])
	}
	return labels[0], nil
}

// supportsRelabel reports whether the files at a path can be labelled one by one. Those mounted with a context cannot.
func supportsRelabel(path string) bool {
	mounts, err := disk.Mounts(path, mountinfo.ParentsFilter)
	if err != nil || len(mounts) == 0 {
		return false
	}
	slices.SortStableFunc(mounts, func(a, b *mountinfo.Info) int { return len(a.Mountpoint) - len(b.Mountpoint) })
	options := "," + mounts[len(mounts)-1].VFSOptions + ","
	return strings.Contains(options, ",seclabel,") && !strings.Contains(options, ",context=")
}
