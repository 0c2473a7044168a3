package csi

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

type podMountState struct {
	volumeID
	// mayBePublished means that NodePublishVolume may have been called. Until then the pod is only waiting for the volume.
	mayBePublished bool
	migrated       bool
	labelUse
}

// globalMountState is the state of a global mount that has a vol_data.json.
type globalMountState struct {
	// staged means that NodeStageVolume succeeded in this run, and no later call has put that in doubt.
	staged bool
	// mounted means that the staging path was a mount point after that call.
	mounted  bool
	context  string
	migrated bool
}

// A tracker holds the pod mounts and global mounts that are on disk, and the pod mounts that are still being
// set up. It derives the Node's volumesInUse from them. A global mount changes only under lockVolume.
type tracker struct {
	report func([]v1.UniqueVolumeName)

	mu           sync.Mutex
	podMounts    map[podMount]podMountState
	globalMounts map[globalMount]globalMountState
	// attachable is the subset of their volumes that the attach/detach controller attaches.
	attachable sets.Set[v1.UniqueVolumeName]
	// reported is the last volumesInUse. It is nil until the Node has been read, because only its
	// status shows what an earlier run had attached.
	reported sets.Set[v1.UniqueVolumeName]
}

func newTracker(report func([]v1.UniqueVolumeName)) *tracker {
	return &tracker{
		report: report, podMounts: map[podMount]podMountState{}, globalMounts: map[globalMount]globalMountState{},
		attachable: sets.New[v1.UniqueVolumeName](),
	}
}

// update runs edit under the lock, and reports volumesInUse if that has changed.
func (t *tracker) update(edit func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	edit()
	// Most nodes attach nothing, and then no mount needs to be looked at.
	if t.reported == nil || len(t.reported)+len(t.attachable) == 0 {
		return
	}
	inUse := sets.New[v1.UniqueVolumeName]()
	for _, state := range t.podMounts {
		inUse.Insert(state.uniqueName())
	}
	for g := range t.globalMounts {
		inUse.Insert(g.uniqueName())
	}
	if t.attachable = t.attachable.Intersection(inUse); !t.reported.Equal(t.attachable) {
		t.reported = t.attachable.Clone()
		t.report(sets.List(t.reported))
	}
}

// startReporting takes over the attachments that the Node lists, and sends the first volumesInUse.
func (t *tracker) startReporting(stored *v1.Node) {
	t.update(func() {
		t.attachable.Insert(stored.Status.VolumesInUse...)
		for _, attached := range stored.Status.VolumesAttached {
			t.attachable.Insert(attached.Name)
		}
		t.reported = sets.New[v1.UniqueVolumeName]("") // differs from every real list, so the first is always sent
	})
}

// setAttachable decides whether volumesInUse lists a volume. One that is listed and may be mounted stays listed, or it
// would be detached from under its pods.
func (t *tracker) setAttachable(volume volumeID, attachable bool) {
	t.update(func() {
		if name := volume.uniqueName(); attachable {
			t.attachable.Insert(name)
		} else if t.attachable.Has(name) && !t.mayBeMountedLocked(volume) {
			t.attachable.Delete(name)
		}
	})
}

func (t *tracker) mayBeMountedLocked(volume volumeID) bool {
	for _, state := range t.podMounts {
		if state.mayBePublished && state.volumeID == volume {
			return true
		}
	}
	for g := range t.globalMounts {
		if g.volumeID == volume {
			return true
		}
	}
	return false
}

// addPodMount records that a pod needs a volume, and returns the pod mount's state. An existing pod mount keeps its
// volumeID, so that the caller can detect an inline volume with the name of one of the pod's PersistentVolumes.
func (t *tracker) addPodMount(m podMount, volume volumeID, migrated bool, podLabel string) (state podMountState) {
	t.update(func() {
		state = t.podMounts[m]
		state.volumeID, state.migrated, state.podLabel = cmp.Or(state.volumeID, volume), migrated, podLabel
		t.podMounts[m] = state
	})
	return state
}

func (t *tracker) setPodMount(m podMount, state podMountState) {
	t.update(func() { t.podMounts[m] = state })
}

// setPublished records whether a pod mount may be published, and with which SELinux context.
func (t *tracker) setPublished(m podMount, mayBePublished bool, context string) {
	t.update(func() {
		if state, known := t.podMounts[m]; known {
			state.mayBePublished, state.context = mayBePublished, context
			t.podMounts[m] = state
		}
	})
}

func (t *tracker) removePodMount(m podMount) {
	t.update(func() { delete(t.podMounts, m) })
}

func (t *tracker) setGlobalMount(g globalMount, state globalMountState) {
	t.update(func() { t.globalMounts[g] = state })
}

func (t *tracker) removeGlobalMount(g globalMount) {
	t.update(func() { delete(t.globalMounts, g) })
}

func (t *tracker) globalMount(g globalMount) (globalMountState, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	state, ok := t.globalMounts[g]
	return state, ok
}

func (t *tracker) allGlobalMounts() []globalMount {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Keys(t.globalMounts))
}

// find returns the pod mounts that match.
func (t *tracker) find(matches func(podMount, podMountState) bool) map[podMount]podMountState {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := map[podMount]podMountState{}
	for m, state := range t.podMounts {
		if matches(m, state) {
			found[m] = state
		}
	}
	return found
}

func (t *tracker) hasPods(g globalMount) bool {
	return len(t.find(func(m podMount, state podMountState) bool { return m.globalMount(state.volumeID) == g })) > 0
}

func (t *tracker) mayBePublished(m podMount) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.podMounts[m].mayBePublished
}

func (t *tracker) publishedForAnother(volume volumeID, pod types.UID) bool {
	return len(t.find(func(m podMount, state podMountState) bool {
		return state.mayBePublished && state.volumeID == volume && m.pod != pod
	})) > 0
}
