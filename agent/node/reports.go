package node

import (
	"context"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

// reports are the facts that other parts of the agent supply. Until a part has
// spoken, the Node keeps what the last run of the agent wrote.
type reports struct {
	pressure                          map[v1.NodeConditionType]bool
	deviceCapacity, deviceAllocatable v1.ResourceList
	volumesInUse                      []v1.UniqueVolumeName
	shuttingDown                      bool
	networkNote                       string
}

// SetPressure says which pressure conditions hold. One that is left out has not been measured yet, and stays as the Node has it.
func (n *Node) SetPressure(pressure map[v1.NodeConditionType]bool) {
	known := map[v1.NodeConditionType]bool{}
	for _, c := range n.Current().Status.Conditions {
		if c.Type == v1.NodeMemoryPressure || c.Type == v1.NodeDiskPressure || c.Type == v1.NodePIDPressure {
			known[c.Type] = c.Status == v1.ConditionTrue
		}
	}
	maps.Copy(known, pressure)
	n.update(func(f *facts) { f.pressure = known })
}

// SetDevices says what the device plugins offer. A resource that is no longer named
// stays on the Node as zero, so that the scheduler sends no pod for it.
func (n *Node) SetDevices(capacity, allocatable v1.ResourceList) {
	n.update(func(f *facts) {
		all := v1.ResourceList{}
		for name := range f.deviceCapacity {
			all[name] = count(0)
		}
		maps.Copy(all, capacity)
		f.deviceCapacity, f.deviceAllocatable = all, maps.Clone(allocatable)
	})
}

// SetVolumesInUse names the attached volumes that must not be detached.
func (n *Node) SetVolumesInUse(names []v1.UniqueVolumeName) {
	sorted := append([]v1.UniqueVolumeName{}, names...)
	slices.Sort(sorted)
	n.update(func(f *facts) { f.volumesInUse = sorted })
}

// SetShuttingDown makes the node NotReady while the machine shuts down.
func (n *Node) SetShuttingDown(down bool) { n.update(func(f *facts) { f.shuttingDown = down }) }

// SetNetworkNote adds text to the message of the Ready condition, and leaves its status as it is.
func (n *Node) SetNetworkNote(text string) { n.update(func(f *facts) { f.networkNote = text }) }

func (r reports) describe(status *v1.NodeStatus) {
	for name, amount := range r.deviceCapacity {
		status.Capacity[name], status.Allocatable[name] = amount, count(0)
		if healthy, listed := r.deviceAllocatable[name]; listed {
			status.Allocatable[name] = healthy
		}
	}
	if r.volumesInUse != nil {
		status.VolumesInUse = r.volumesInUse
	}
}

// Await waits until the Node, as the API has it, passes a test. It is not judged
// while a write is in flight, which might undo what the test has seen.
func (n *Node) Await(ctx context.Context, test func(stored *v1.Node) bool) error {
	for {
		n.mu.Lock()
		stored, writing, changed := fresher(n.watched, n.written), n.writing, n.storedChanged
		n.mu.Unlock()
		if stored != nil && !writing && test(stored) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// noteStored makes a change to what is known of the API's Node, and wakes Await.
func (n *Node) noteStored(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	close(n.storedChanged)
	n.storedChanged = make(chan struct{})
}

// fresher returns the reply to the last write until the watch has caught up with it.
func fresher(watched, written *v1.Node) *v1.Node {
	if watched != nil && written != nil {
		if order, err := resourceversion.CompareResourceVersion(written.ResourceVersion, watched.ResourceVersion); err == nil && order > 0 {
			return written
		}
	}
	return watched
}
