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

// useState is what is known of a use.
type useState struct {
	id
	// recorded means that it may be published. Until then the pod only waits for the volume.
	recorded bool
	migrated bool
}

// stageState is what is known of a stage that has a record.
type stageState struct {
	// certain means that the driver's last word on it, in this run, was that it is staged.
	certain bool
	// mounted means that the driver then had something mounted at the staging path.
	mounted  bool
	context  string
	migrated bool
}

// A ledger is the records on disk, with the pods that wait to make one. It tells the
// node which volumes must not be detached. A volume's stage changes only in its turn.
type ledger struct {
	report func([]v1.UniqueVolumeName)

	mu     sync.Mutex
	uses   map[use]useState
	stages map[stage]stageState
	// holds counts the uses and stages of each volume.
	holds map[v1.UniqueVolumeName]int
	// attachable has those of these volumes that a controller attaches.
	attachable sets.Set[v1.UniqueVolumeName]
	// reported is nil until the Node has been read, since only it knows what an earlier run had attached.
	reported sets.Set[v1.UniqueVolumeName]
}

func newLedger(report func([]v1.UniqueVolumeName)) *ledger {
	return &ledger{
		report: report, uses: map[use]useState{}, stages: map[stage]stageState{},
		holds: map[v1.UniqueVolumeName]int{}, attachable: sets.New[v1.UniqueVolumeName](),
	}
}

// change makes a change, and reports the volumes in use if they are now others.
func (l *ledger) change(edit func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	edit()
	if l.reported != nil && !l.reported.Equal(l.attachable) {
		l.reported = l.attachable.Clone()
		l.report(sets.List(l.reported))
	}
}

// hold adds to a volume's count. The caller has the lock.
func (l *ledger) hold(volume id, by int) {
	name := volume.uniqueName()
	if l.holds[name] += by; l.holds[name] == 0 {
		delete(l.holds, name)
		l.attachable.Delete(name)
	}
}

// open starts the reports.
func (l *ledger) open(stored *v1.Node) {
	l.change(func() {
		l.attachable.Insert(stored.Status.VolumesInUse...)
		for _, attached := range stored.Status.VolumesAttached {
			l.attachable.Insert(attached.Name)
		}
		l.attachable = l.attachable.Intersection(sets.KeySet(l.holds))
		l.reported = sets.New[v1.UniqueVolumeName]("") // equal to no list, so the first is always sent
	})
}

func (l *ledger) setAttachable(volume id, attachable bool) {
	l.change(func() {
		name := volume.uniqueName()
		if l.attachable.Delete(name); attachable && l.holds[name] > 0 {
			l.attachable.Insert(name)
		}
	})
}

// want notes that a pod needs a volume, and returns what was known of that already.
// A use keeps its first volume: an inline one may have the name of the pod's PersistentVolume.
func (l *ledger) want(u use, volume id, migrated bool) (state useState) {
	l.change(func() {
		state = l.uses[u]
		state.id, state.migrated = cmp.Or(state.id, volume), migrated
		l.putUse(u, state)
	})
	return state
}

func (l *ledger) setUse(u use, state useState) { l.change(func() { l.putUse(u, state) }) }

// putUse is setUse for a caller that has the lock.
func (l *ledger) putUse(u use, state useState) {
	l.hold(state.id, 1)
	if before, known := l.uses[u]; known {
		l.hold(before.id, -1)
	}
	l.uses[u] = state
}

func (l *ledger) dropUse(u use) {
	l.change(func() {
		if before, known := l.uses[u]; known {
			l.hold(before.id, -1)
			delete(l.uses, u)
		}
	})
}

func (l *ledger) setStage(s stage, state stageState) {
	l.change(func() {
		if _, known := l.stages[s]; !known {
			l.hold(s.id, 1)
		}
		l.stages[s] = state
	})
}

func (l *ledger) dropStage(s stage) {
	l.change(func() {
		if _, known := l.stages[s]; known {
			l.hold(s.id, -1)
			delete(l.stages, s)
		}
	})
}

func (l *ledger) stage(s stage) (stageState, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	state, ok := l.stages[s]
	return state, ok
}

func (l *ledger) allStages() []stage {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Keys(l.stages))
}

// find returns the uses that pass a test.
func (l *ledger) find(test func(use, useState) bool) map[use]useState {
	l.mu.Lock()
	defer l.mu.Unlock()
	found := map[use]useState{}
	for u, state := range l.uses {
		if test(u, state) {
			found[u] = state
		}
	}
	return found
}

func (l *ledger) wanted(s stage) bool {
	return len(l.find(func(u use, state useState) bool { return u.stage(state.id) == s })) > 0
}

func (l *ledger) recorded(u use) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.uses[u].recorded
}

func (l *ledger) publishedForAnother(volume id, pod types.UID) bool {
	return len(l.find(func(u use, state useState) bool { return state.recorded && state.id == volume && u.pod != pod })) > 0
}
