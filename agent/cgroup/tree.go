// Package cgroup owns the cgroups above the containers: kubepods, its tiers by
// quality of service, and one cgroup for each pod. The runtime owns those below.
//
// It writes the control files itself. Under the systemd driver it also makes
// each cgroup a slice with the same values, so that systemd keeps them.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
	"keelson/internal/wake"
)

// Options are the node's settings for cgroups.
type Options struct {
	// Driver is cgroupfs or systemd. Root is the cgroup that kubepods goes in.
	Driver, Root string
	// Without PerQOS there is no tree, and the runtime places the containers.
	PerQOS, CPUCFSQuota bool
	CPUCFSQuotaPeriod   time.Duration
	// PodPIDsLimit applies if it is positive.
	PodPIDsLimit int64
	// Enforce holds all pods together to Limit.
	Enforce bool
	// Limit is the node's capacity minus its reservations.
	Limit v1.ResourceList
	// Reservations limit the cgroups of the machine's daemons.
	Reservations []Reservation
	// QOSReservedPercent, if set, is how much of the memory that a class requests is kept from the lower ones.
	QOSReservedPercent *int64
	// Unthrottled, if set, tells the pods that get no CPU quota.
	Unthrottled func(*v1.Pod) bool
}

// A Tree is the cgroups of a node's pods. Calls for different pods may run at
// the same time, once Setup has returned.
type Tree struct {
	options  Options
	mount    string
	mounts   hierarchies
	kernel   kernel
	systemd  slicer // nil under the cgroupfs driver
	kubepods name
	sizes    []pageSize
	// refused wakes Run.
	refused wake.Signal

	mu        sync.Mutex
	applied   map[types.UID]limits
	demands   demands
	tiers     tiers // as last written
	balancing bool
}

// New checks the options and finds the hierarchies. It changes nothing.
func New(o Options) (*Tree, error) {
	return newTree(o, mountPoint, cgroupFS{}, &bus{})
}

func newTree(o Options, mount string, k kernel, systemd slicer) (*Tree, error) {
	o.CPUCFSQuotaPeriod = cmp.Or(o.CPUCFSQuotaPeriod, defaultPeriod)
	t := &Tree{options: o, mount: mount, kernel: k, refused: wake.New(), applied: map[types.UID]limits{}, demands: newDemands()}
	switch o.Driver {
	case "", "cgroupfs":
	case "systemd":
		t.systemd = systemd
	default:
		return nil, fmt.Errorf("cgroupDriver %q is neither cgroupfs nor systemd", o.Driver)
	}
	root, err := parseRoot(o.Root, t.systemd != nil)
	if err != nil {
		return nil, err
	}
	t.kubepods = root.child("kubepods")
	if o.PerQOS {
		if t.mounts, err = findHierarchies(mount); err != nil {
			return nil, err
		}
		if o.PodPIDsLimit > 0 && t.mounts.byController["pids"] == "" {
			return nil, fmt.Errorf("podPidsLimit is set, but %s has no pids controller", mount)
		}
	}
	return t, nil
}

func classes() []v1.PodQOSClass {
	return []v1.PodQOSClass{v1.PodQOSGuaranteed, v1.PodQOSBurstable, v1.PodQOSBestEffort}
}

// tierOf returns the cgroup that holds the pods of a class.
func (t *Tree) tierOf(class v1.PodQOSClass) name {
	if class == v1.PodQOSGuaranteed {
		return t.kubepods
	}
	return t.kubepods.child(strings.ToLower(string(class)))
}

func (t *Tree) nameOf(class v1.PodQOSClass, uid types.UID) name {
	return t.tierOf(class).child("pod" + string(uid))
}

func (t *Tree) path(n name) string { return n.path(t.systemd != nil) }

func (t *Tree) dir(controller string, n name) string {
	return filepath.Join(t.mounts.byController[controller], t.path(n))
}

// Parent returns the cgroup that the runtime puts a pod's containers in.
func (t *Tree) Parent(pod *v1.Pod) string {
	if !t.options.PerQOS {
		return ""
	}
	return t.path(t.nameOf(podspec.QOS(pod), pod.UID))
}

// Pods lists the pods that have a cgroup in any hierarchy.
func (t *Tree) Pods() ([]types.UID, error) {
	uids := sets.New[types.UID]()
	for _, mount := range t.mounts.all {
		for _, class := range classes() {
			entries, err := os.ReadDir(filepath.Join(mount, t.path(t.tierOf(class))))
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return nil, fmt.Errorf("list the pods' cgroups: %w", err)
			}
			for _, entry := range entries {
				if uid, ok := podUID(entry.Name(), t.systemd != nil); ok && entry.IsDir() {
					uids.Insert(uid)
				}
			}
		}
	}
	return sets.List(uids), nil
}

// MemoryUsage returns the bytes charged to a pod, page cache included. It is
// zero if pods have no cgroups of their own.
func (t *Tree) MemoryUsage(pod *v1.Pod) (int64, error) {
	if !t.options.PerQOS {
		return 0, nil
	}
	return t.memoryUsage(t.nameOf(podspec.QOS(pod), pod.UID))
}

func (t *Tree) memoryUsage(n name) (int64, error) {
	file := "memory.usage_in_bytes"
	if t.mounts.v2 {
		file = "memory.current"
	}
	text, err := os.ReadFile(filepath.Join(t.dir("memory", n), file))
	if err != nil {
		return 0, fmt.Errorf("read the memory usage: %w", err)
	}
	return strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
}
