package pod

import (
	"cmp"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/internal/podspec"
)

// A ledger shares out the node's room: who is admitted, at what size, and who
// waits for whom. It is the one place where pods affect each other.
type ledger struct {
	settings *Settings
	node     func() *v1.Node

	mu       sync.Mutex
	accounts map[types.UID]*account
	// These follow from the accounts, and only file changes them. holders take up room,
	// and stayers are those of them that are not leaving. askers wait to be admitted or resized.
	holders, stayers admission.Tenants
	askers           map[types.UID]*account
	turn             int
	// refusal is set while the node takes no pod at all.
	refusal *plan.Eviction
}

// A grant is the ledger's word on one pod.
type grant struct {
	// pod is the newest spec, with the resources that it has been given.
	pod      *v1.Pod
	admitted bool
	eviction *plan.Eviction
	resize   status.Resize
}

type account struct {
	grant
	desired *v1.Pod
	wake    func()
	// leaving is true of a pod that will give its room back unasked, and released once it has.
	leaving, released bool
	// asked orders the pods that wait to be resized.
	asked int
}

func newLedger(settings *Settings, node func() *v1.Node) *ledger {
	return &ledger{settings: settings, node: node, accounts: map[types.UID]*account{}, askers: map[types.UID]*account{}}
}

// file follows every change to an account, so that no decision on one pod has to read them all.
func (l *ledger) file(a *account) {
	uid := a.pod.UID
	enter := func(among *admission.Tenants, belongs bool) {
		if belongs {
			among.Set(a.pod)
		} else {
			among.Remove(uid)
		}
	}
	enter(&l.holders, a.admitted && !a.released)
	enter(&l.stayers, a.admitted && !a.leaving)
	if !a.leaving && (!a.admitted || a.pod != a.desired) {
		l.askers[uid] = a
	} else {
		delete(l.askers, uid)
	}
}

// open makes a pod's account. A pod that is already running is not admitted
// again. One that has ever run has the resources that its status shows.
func (l *ledger) open(pod *v1.Pod, running bool, wake func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := &account{desired: pod, wake: wake}
	a.admitted, a.leaving, a.resize.AllocatedGeneration = running, isLeaving(pod), pod.Generation
	a.pod = withResources(pod, func(name string) *v1.ResourceRequirements {
		return cmp.Or(status.OwnResources(pod, &pod.Status, name), l.settings.inheritedGrant(pod.UID, name))
	})
	l.accounts[pod.UID] = a
	l.file(a)
}

func isLeaving(pod *v1.Pod) bool {
	return pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase)
}

func (l *ledger) grant(uid types.UID) grant {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.accounts[uid].grant
}

func (l *ledger) end(a *account, eviction *plan.Eviction) {
	a.eviction, a.leaving = eviction, true
	l.file(a)
	a.wake()
}

// evict ends a pod. A second order can only shorten the grace period of the first.
func (l *ledger) evict(uid types.UID, eviction *plan.Eviction) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch a := l.accounts[uid]; {
	case a == nil:
	case a.eviction == nil:
		l.end(a, eviction)
	case eviction.Grace != nil && (a.eviction.Grace == nil || *eviction.Grace < *a.eviction.Grace):
		hastened := *a.eviction
		hastened.Grace = eviction.Grace
		l.end(a, &hastened)
	}
}

// leave notes that a pod is on its way out.
func (l *ledger) leave(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[uid]
	a.leaving = true
	l.file(a)
}

// release frees a pod's room for those that wait.
func (l *ledger) release(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[uid]
	if a.released {
		return
	}
	a.leaving, a.released = true, true
	l.file(a)
	l.grantResizes()
	for _, asker := range l.askers {
		if !asker.admitted {
			asker.wake()
		}
	}
}

// lingering names the pods that are leaving and still take up room.
func (l *ledger) lingering() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var names []string
	for _, a := range l.accounts {
		if a.admitted && a.leaving && !a.released {
			names = append(names, nameOf(a.pod).String())
		}
	}
	slices.Sort(names)
	return names
}

func (l *ledger) close(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[uid]
	a.leaving, a.released = true, true
	l.file(a)
	delete(l.accounts, uid)
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
