package csi

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
	"keelson/volumes/internal/disk"
)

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

// containerLabels returns the labels that the pod's containers need on the volume's files. There are several only if they
// differ. A container that sets no level has none, since only the runtime knows its level.
func (r Request) containerLabels(fileContext string) (labels []string) {
	base := strings.SplitN(fileContext, ":", 4)
	if len(base) < 3 {
		return nil
	}
	for c := range podspec.Containers(r.Pod) {
		options := r.security().SELinuxOptions
		if c.SecurityContext != nil {
			options = cmp.Or(c.SecurityContext.SELinuxOptions, options)
		}
		if options != nil && options.Level != "" && slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == r.Volume.Name }) {
			labels = append(labels, strings.Join([]string{cmp.Or(options.User, base[0]), base[1], base[2], options.Level}, ":"))
		}
	}
	return slices.Compact(labels)
}

func mixedLabelsError(labels []string) error {
	return fmt.Errorf("%w by the pod's containers: %q", errMixedLabels, labels)
}

// podLabel returns the one label of the pod's containers, or "" if the runtime must label the files one by one.
func (r Request) podLabel(fileContext string) (string, error) {
	switch labels := r.containerLabels(fileContext); {
	case len(labels) == 0 || ptr.Deref(r.security().SELinuxChangePolicy, "") == v1.SELinuxChangePolicyRecursive:
		return "", nil
	case len(labels) > 1:
		return "", mixedLabelsError(labels)
	case strings.ContainsAny(labels[0], "\"\\"):
		return "", fmt.Errorf("%w %q", errBadLabel, labels[0])
	default:
		return labels[0], nil
	}
}

// mayHaveContext reports whether the release mounts volumes of this access mode with a label, if their driver can.
func (v *Volumes) mayHaveContext(r Request) bool {
	return v.options.Gates.On("SELinuxMountReadWriteOncePod") && (r.isReadWriteOncePod() || v.options.Gates.On("SELinuxMount"))
}

// CheckLabels refuses a pod whose containers would use one PersistentVolume with different labels. As in stock, the
// rule follows the access mode alone: it holds for every kind of volume, driver and seLinuxChangePolicy.
func (v *Volumes) CheckLabels(pod *v1.Pod, volume *v1.Volume, pv *v1.PersistentVolume) error {
	r := Request{Pod: pod, Volume: volume, PV: pv}
	labels := r.containerLabels(v.options.FileContext)
	if len(labels) < 2 || !v.mayHaveContext(r) {
		return nil
	}
	err := mixedLabelsError(labels)
	v.labels.countProblem(r, err, true)
	return err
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
	supported := ptr.Deref(settings.SELinuxMount, false)
	byContext := supported && v.mayHaveContext(r)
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
