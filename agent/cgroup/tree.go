// Package cgroup owns the cgroups above the containers: kubepods, the QoS cgroups and one cgroup for
// each pod. The runtime owns those below. It also reads the usage of any cgroup, and watches containers
// for OOM kills. Stock's counterparts are the container manager and its QoS and pod container managers.
//
// It writes the control files itself. Under the systemd driver it also makes each cgroup a slice
// with the same values, so that systemd does not reset them.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/cri/spec"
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
	// Enforce applies Limit to kubepods, as enforceNodeAllocatable: [pods] asks.
	Enforce bool
	// Limit is the node's capacity minus its reservations.
	Limit v1.ResourceList
	// Reservations limit the cgroups of the system's and Kubernetes' daemons.
	Reservations []Reservation
	// QOSReservedPercent, if set, is the part of a QoS class's memory requests that lower classes may not use.
	QOSReservedPercent *int64
	MemoryQoS          spec.MemoryQoS
	// SkipCPUQuota, if set, reports whether a pod gets no CPU quota.
	SkipCPUQuota func(*v1.Pod) bool
}

// A Tree is the cgroups of a node's pods. Calls for different pods may run at
// the same time, once Setup has returned.
type Tree struct {
	options  Options
	mount    string
	mounts   hierarchies
	kernel   kernel
	systemd  sliceClient // nil under the cgroupfs driver
	kubepods cgroupName
	hugeTLB  []hugeTLBFile
	// retry wakes Run after the kernel has refused a limit.
	retry wake.Signal
	// releaseChanged is nil without cgroupsPerQOS.
	releaseChanged <-chan struct{}

	mu               sync.Mutex
	applied          map[types.UID]resourceConfig
	requests         map[types.UID]requests
	milliCPU, memory map[v1.PodQOSClass]int64 // the sums of requests
	qos              qosLimits                // as last written
	syncingQOS       bool
}

// New checks the options and systemd, and finds the hierarchies. It changes nothing.
func New(o Options) (*Tree, error) {
	return newTree(o, mountPoint, cgroupFS{}, &systemdBus{})
}

func newTree(o Options, mount string, k kernel, systemd sliceClient) (*Tree, error) {
	o.CPUCFSQuotaPeriod = cmp.Or(o.CPUCFSQuotaPeriod, defaultPeriod)
	t := &Tree{options: o, mount: mount, kernel: k, retry: wake.New(), applied: map[types.UID]resourceConfig{}}
	t.requests, t.milliCPU, t.memory = map[types.UID]requests{}, map[v1.PodQOSClass]int64{}, map[v1.PodQOSClass]int64{}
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
		if t.systemd != nil {
			if err := checkSystemd(t.systemd, t.mounts.v2, o.CPUCFSQuotaPeriod); err != nil {
				return nil, err
			}
		}
	}
	return t, nil
}

func qosClasses() []v1.PodQOSClass {
	return []v1.PodQOSClass{v1.PodQOSGuaranteed, v1.PodQOSBurstable, v1.PodQOSBestEffort}
}

// qosCgroup returns the cgroup that holds the pods of a QoS class. For Guaranteed, that is kubepods itself.
func (t *Tree) qosCgroup(class v1.PodQOSClass) cgroupName {
	if class == v1.PodQOSGuaranteed {
		return t.kubepods
	}
	return t.kubepods.child(strings.ToLower(string(class)))
}

func (t *Tree) podCgroup(class v1.PodQOSClass, uid types.UID) cgroupName {
	return t.qosCgroup(class).child("pod" + string(uid))
}

func (t *Tree) cgroupOf(pod *v1.Pod) cgroupName { return t.podCgroup(podspec.QOS(pod), pod.UID) }

func (t *Tree) path(n cgroupName) string { return n.path(t.systemd != nil) }

func (t *Tree) dir(controller string, n cgroupName) string {
	return filepath.Join(t.mounts.byController[controller], t.path(n))
}

// dirs returns a cgroup's folder in each hierarchy that Keelson sets limits in. There are none without cgroupsPerQOS.
func (t *Tree) dirs(n cgroupName) (dirs []string) {
	for _, controller := range t.mounts.limited() {
		dirs = append(dirs, t.dir(controller, n))
	}
	return slices.Compact(dirs) // controllers may share a hierarchy
}

// QOSCgroups returns kubepods and then the Burstable and BestEffort cgroups, or nil without cgroupsPerQOS.
func (t *Tree) QOSCgroups() []string {
	if !t.options.PerQOS {
		return nil
	}
	return []string{t.path(t.kubepods), t.path(t.qosCgroup(v1.PodQOSBurstable)), t.path(t.qosCgroup(v1.PodQOSBestEffort))}
}

// Parent returns the cgroup that the runtime puts a pod's containers in.
func (t *Tree) Parent(pod *v1.Pod) string {
	if !t.options.PerQOS {
		return ""
	}
	return t.path(t.cgroupOf(pod))
}

// Pods lists the pods that have a cgroup in any hierarchy.
func (t *Tree) Pods() ([]types.UID, error) {
	uids := sets.New[types.UID]()
	for _, mount := range t.mounts.all {
		for _, class := range qosClasses() {
			entries, err := os.ReadDir(filepath.Join(mount, t.path(t.qosCgroup(class))))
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
	return t.memoryUsage(t.cgroupOf(pod))
}

func (t *Tree) memoryUsage(n cgroupName) (int64, error) {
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
