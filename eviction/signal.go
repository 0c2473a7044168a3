package eviction

import (
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"
)

// A Signal names something that a node can run out of.
type Signal string

// The signals.
const (
	Memory            Signal = "memory.available"
	AllocatableMemory Signal = "allocatableMemory.available"
	NodeFS            Signal = "nodefs.available"
	NodeInodes        Signal = "nodefs.inodesFree"
	ImageFS           Signal = "imagefs.available"
	ImageInodes       Signal = "imagefs.inodesFree"
	ContainerFS       Signal = "containerfs.available"
	ContainerInodes   Signal = "containerfs.inodesFree"
	PIDs              Signal = "pid.available"
)

// signals lists the signals in the order in which they are reclaimed.
func signals() []Signal {
	return []Signal{Memory, AllocatableMemory, NodeFS, NodeInodes, ImageFS, ImageInodes, ContainerFS, ContainerInodes, PIDs}
}

// Resources that pods use and cannot request.
const (
	inodes v1.ResourceName = "inodes"
	pids   v1.ResourceName = "pids"
)

func (s Signal) resource() v1.ResourceName {
	switch {
	case s == Memory || s == AllocatableMemory:
		return v1.ResourceMemory
	case s == PIDs:
		return pids
	case strings.HasSuffix(string(s), ".inodesFree"):
		return inodes
	}
	return v1.ResourceEphemeralStorage
}

// Format writes an amount of the signal's resource as a quantity, with bytes rounded down to KiB.
func (s Signal) Format(amount int64) string {
	if r := s.resource(); r == inodes || r == pids || amount < 1024 {
		return strconv.FormatInt(amount, 10)
	}
	return resource.NewQuantity(amount&^1023, resource.BinarySI).String()
}

type observation struct {
	available, capacity int64
	// usage is a memory cgroup's usage with all its page cache, which the kernel compares with its thresholds.
	usage int64
	// What a file system holds: images; containers' writable layers; logs and local volumes.
	images, layers, podFiles bool
}

// observations has no entry for a signal without a limit, such as inodes on btrfs.
type observations map[Signal]observation

// diskObservations treats equal pointers as the same file system.
func diskObservations(nodefs, imagefs, containerfs *statsapi.FsStats) observations {
	all := observations{}
	add := func(signal Signal, fs *statsapi.FsStats, available, capacity *uint64) {
		if available != nil && int64Value(capacity) > 0 {
			all[signal] = observation{
				available: int64Value(available), capacity: int64Value(capacity),
				images: fs == imagefs, layers: fs == containerfs, podFiles: fs == nodefs,
			}
		}
	}
	for pair, fs := range map[[2]Signal]*statsapi.FsStats{
		{NodeFS, NodeInodes}: nodefs, {ImageFS, ImageInodes}: imagefs, {ContainerFS, ContainerInodes}: containerfs,
	} {
		if fs != nil {
			add(pair[0], fs, fs.AvailableBytes, fs.CapacityBytes)
			add(pair[1], fs, fs.InodesFree, fs.Inodes)
		}
	}
	return all
}

func int64Value(value *uint64) int64 { return int64(ptr.Deref(value, 0)) }
