package csi

import (
	"cmp"
	"errors"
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

var (
	errBadLabel    = errors.New("invalid SELinux label")
	errMixedLabels = errors.New("volume is used with conflicting SELinux labels")
)

// A labelUse is how one pod's mount of a volume is labelled.
type labelUse struct {
	// podLabel is the result of Request.podLabel. It is "" for a reconstructed mount until its pod is set up.
	podLabel string
	// context is the label in the mount's options, which saves the runtime from relabelling each file, or "".
	context string
}

// podLabel returns the SELinux label that the pod's containers need on the volume's files. It is "" if the runtime must
// label them one by one: only it knows the level of a container that sets none.
func (r Request) podLabel(fileContext string) (string, error) {
	base := strings.SplitN(fileContext, ":", 4)
	if len(base) < 3 || r.podMount().block || ptr.Deref(r.security().SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive {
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
		return "", fmt.Errorf("%w by the pod's containers: %q", errMixedLabels, labels)
	case strings.ContainsAny(labels[0], "\"\\"):
		return "", fmt.Errorf("%w %q", errBadLabel, labels[0])
	}
	return labels[0], nil
}

// chooseContext returns the context for a pod's new mount of a volume, given the mounts of the volume's other pods.
// byContext means that a volume which no pod has yet is mounted with its pod's label.
//
// All pods of a volume share its context, which lasts until the last of them is gone. So a pod with the same label as
// the others takes the volume as it is, even if byContext has changed since it was mounted. conflict is another pod
// whose label differs. That is fatal, unless every pod leaves the labelling to the runtime.
func chooseContext(podLabel string, byContext bool, others []labelUse) (context string, conflict *labelUse, fatal bool) {
	if byContext {
		context = podLabel
	}
	for _, other := range others {
		switch {
		case cmp.Or(other.context, other.podLabel) == podLabel:
			context = other.context
		case byContext || other.context != "":
			return "", &other, true
		default:
			conflict = &other
		}
	}
	return context, conflict, false
}

// mountContext returns the SELinux context to mount the volume with, or "". The caller holds the volume's lock.
func (p *PublishedVolume) mountContext(settings storagev1.CSIDriverSpec) (string, error) {
	v, r := p.volumes, p.request
	if v.options.FileContext == "" || r.PV == nil || r.podMount().block {
		return "", nil
	}
	var others []labelUse
	for m, state := range v.tracker.find(func(_ podMount, s podMountState) bool { return s.mayBePublished && s.volumeID == r.volumeID() }) {
		if m == r.podMount() {
			return state.context, nil // a pod keeps its mount as it is, whatever release made it
		}
		others = append(others, state.labelUse)
	}
	supported, gates := ptr.Deref(settings.SELinuxMount, false), v.options.Gates
	byContext := supported && gates.On("SELinuxMountReadWriteOncePod") && (r.isReadWriteOncePod() || gates.On("SELinuxMount"))
	label, problem := r.podLabel(v.options.FileContext)
	context, conflict, fatal := chooseContext(label, byContext, others)
	if problem != nil {
		fatal = fatal || byContext
	} else if conflict != nil {
		problem = fmt.Errorf("conflicting SELinux labels of volume %s: %q and %q; pods that share it need the same seLinuxOptions and seLinuxChangePolicy, or all the policy Recursive",
			r.name(), cmp.Or(conflict.context, conflict.podLabel), label)
	}
	if problem != nil && (supported || fatal) {
		v.labels.countProblem(r, problem, fatal)
	} else if supported && label != "" && len(others) == 0 {
		v.labels.countAdmitted(r)
	}
	if fatal {
		return "", problem
	}
	return context, nil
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
