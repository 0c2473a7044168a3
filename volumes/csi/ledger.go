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

// podMountState is what is known of a use.
type podMountState struct {
	volumeID
	// mayBePublished means that it may be published. Until then the pod only waits for the volume.
	mayBePublished bool
	migrated       bool
}

// globalMountState is what is known of a stage that has a record.
type globalMountState struct {
	// staged means that the driver's last word on it, in this run, was that it is staged.
	staged bool
	// mounted means that the driver then had something mounted at the staging path.
	mounted  bool
	context  string
	migrated bool
}

// A tracker is the records on disk, with the pods that wait to make one. It tells the
// node which volumes must not be detached. A volume's stage changes only in its turn.
type tracker struct {
	report func([]v1.UniqueVolumeName)

	mu           sync.Mutex
	podMounts    map[podMount]podMountState
	globalMounts map[globalMount]globalMountState
	// refCounts counts the uses and stages of each volume.
	refCounts map[v1.UniqueVolumeName]int
	// attachable has those of these volumes that a controller attaches.
	attachable sets.Set[v1.UniqueVolumeName]
	// reported is nil until the Node has been read, since only it knows what an earlier run had attached.
	reported sets.Set[v1.UniqueVolumeName]
}

func newTracker(report func([]v1.UniqueVolumeName)) *tracker {
	return &tracker{
		report: report, podMounts: map[podMount]podMountState{}, globalMounts: map[globalMount]globalMountState{},
		refCounts: map[v1.UniqueVolumeName]int{}, attachable: sets.New[v1.UniqueVolumeName](),
	}
}

// update makes a change, and reports the volumes in use if they are now others.
func (l *tracker) update(edit func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	edit()
	if l.reported != nil && !l.reported.Equal(l.attachable) {
		l.reported = l.attachable.Clone()
		l.report(sets.List(l.reported))
	}
}

// addRef adds to a volume's count. The caller has the lock.
func (l *tracker) addRef(volume volumeID, by int) {
	name := volume.uniqueName()
	if l.refCounts[name] += by; l.refCounts[name] == 0 {
		delete(l.refCounts, name)
		l.attachable.Delete(name)
	}
}

// startReporting starts the reports.
func (l *tracker) startReporting(stored *v1.Node) {
	l.update(func() {
		l.attachable.Insert(stored.Status.VolumesInUse...)
		for _, attached := range stored.Status.VolumesAttached {
			l.attachable.Insert(attached.Name)
		}
		l.attachable = l.attachable.Intersection(sets.KeySet(l.refCounts))
		l.reported = sets.New[v1.UniqueVolumeName]("") // equal to no list, so the first is always sent
	})
}

func (l *tracker) setAttachable(volume volumeID, attachable bool) {
	l.update(func() {
		name := volume.uniqueName()
		if l.attachable.Delete(name); attachable && l.refCounts[name] > 0 {
			l.attachable.Insert(name)
		}
	})
}

// addPodMount notes that a pod needs a volume, and returns what was known of that already.
// A use keeps its first volume: an inline one may have the name of the pod's PersistentVolume.
func (l *tracker) addPodMount(u podMount, volume volumeID, migrated bool) (state podMountState) {
	l.update(func() {
		state = l.podMounts[u]
		state.volumeID, state.migrated = cmp.Or(state.volumeID, volume), migrated
		l.setPodMountLocked(u, state)
	})
	return state
}

func (l *tracker) setPodMount(u podMount, state podMountState) {
	l.update(func() { l.setPodMountLocked(u, state) })
}

// setPodMountLocked is setUse for a caller that has the lock.
func (l *tracker) setPodMountLocked(u podMount, state podMountState) {
	l.addRef(state.volumeID, 1)
	if before, known := l.podMounts[u]; known {
		l.addRef(before.volumeID, -1)
	}
	l.podMounts[u] = state
}

func (l *tracker) removePodMount(u podMount) {
	l.update(func() {
		if before, known := l.podMounts[u]; known {
			l.addRef(before.volumeID, -1)
			delete(l.podMounts, u)
		}
	})
}

func (l *tracker) setGlobalMount(s globalMount, state globalMountState) {
	l.update(func() {
		if _, known := l.globalMounts[s]; !known {
			l.addRef(s.volumeID, 1)
		}
		l.globalMounts[s] = state
	})
}

func (l *tracker) removeGlobalMount(s globalMount) {
	l.update(func() {
		if _, known := l.globalMounts[s]; known {
			l.addRef(s.volumeID, -1)
			delete(l.globalMounts, s)
		}
	})
}

func (l *tracker) globalMount(s globalMount) (globalMountState, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	state, ok := l.globalMounts[s]
	return state, ok
}

func (l *tracker) allGlobalMounts() []globalMount {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.globalMounts))
}

// find returns the uses that pass a test.
func (l *tracker) find(test func(podMount, podMountState) bool) map[podMount]podMountState {
	l.mu.Lock()
	defer l.mu.Unlock()
	found := map[podMount]podMountState{}
	for u, state := range l.podMounts {
		if test(u, state) {
			found[u] = state
		}
	}
	return found
}

func (l *tracker) hasPods(s globalMount) bool {
	return len(l.find(func(u podMount, state podMountState) bool { return u.globalMount(state.volumeID) == s })) > 0
}

func (l *tracker) mayBePublished(u podMount) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.podMounts[u].mayBePublished
}

func (l *tracker) publishedForAnother(volume volumeID, pod types.UID) bool {
	return len(l.find(func(u podMount, state podMountState) bool {
		return state.mayBePublished && state.volumeID == volume && u.pod != pod
	})) > 0
}
