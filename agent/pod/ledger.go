package pod

import (
	"cmp"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	resourcehelper "k8s.io/component-helpers/resource"

	"keelson/agent/admission"
	"keelson/agent/plan"
	"keelson/agent/status"
	"keelson/cri/spec"
	"keelson/internal/podspec"
)

const rejectedPrefix = "Pod was rejected: "

// A ledger shares out the node's room: who is admitted, at what size, and who
// waits for whom. It is the one place where pods affect each other.
type ledger struct {
	settings *Settings
	node     func() *v1.Node

	mu       sync.Mutex
	accounts map[types.UID]*account
	turn     int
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
	return &ledger{settings: settings, node: node, accounts: map[types.UID]*account{}}
}

// open makes a pod's account. A pod that is already running is not admitted
// again. One that has ever run has the resources that its status shows.
func (l *ledger) open(pod *v1.Pod, running bool, wake func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := &account{desired: pod, wake: wake}
	a.admitted, a.leaving, a.resize.Granted = running, isLeaving(pod), pod.Generation
	a.pod = withResources(pod, func(name string) *v1.ResourceRequirements {
		return cmp.Or(status.OwnResources(pod, &pod.Status, name), l.settings.inheritedGrant(pod.UID, name))
	})
	l.accounts[pod.UID] = a
}

func isLeaving(pod *v1.Pod) bool {
	return pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase)
}

// update takes a pod's newest spec. A change of its resources is a wish, to be granted if there is room.
func (l *ledger) update(pod *v1.Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[pod.UID]
	if !plan.SamePodSize(a.desired, pod) {
		l.turn++
		a.asked = l.turn
	}
	granted := a.pod
	a.desired, a.pod = pod, pod
	a.leaving = a.leaving || isLeaving(pod)
	if !a.admitted && pod.Status.StartTime == nil || plan.SamePodSize(granted, pod) {
		a.resize.Reason, a.resize.Message = "", ""
		return
	}
	a.pod = withResources(pod, func(name string) *v1.ResourceRequirements {
		if c, _ := podspec.Container(granted, name); c != nil {
			return &c.Resources
		}
		return nil
	})
	l.grantResizes()
}

// withResources returns pod with each container's resources replaced by those that of gives, if any.
func withResources(pod *v1.Pod, of func(container string) *v1.ResourceRequirements) *v1.Pod {
	sized := pod
	for c := range podspec.Containers(pod) {
		if resources := of(c.Name); resources != nil && !plan.SameSize(*resources, c.Resources) {
			if sized == pod {
				sized = pod.DeepCopy()
			}
			target, _ := podspec.Container(sized, c.Name)
			target.Resources = *resources
		}
	}
	return sized
}

func (l *ledger) grant(uid types.UID) grant {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.accounts[uid].grant
}

// admit tries to admit a pod that has no verdict yet. The pod is woken when it is
// worth another try. If fresh is false and the node's labels are the obstacle, it
// gives no verdict and asks for a fresher node.
func (l *ledger) admit(uid types.UID, node *v1.Node, fresh bool) (wantsFresh bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	a := l.accounts[uid]
	if a.admitted || a.leaving || l.namesakeLingers(a) {
		return false
	}

	if l.refusal != nil {
		a.evict(l.refusal)
		return false
	}

	// Room that others are giving back is waited for, and is never a cause to refuse.
	verdict := admission.Check(a.pod, l.holders(func(other *account) bool { return !other.leaving }), node, l.settings.Admission)
	switch {
	case verdict.Affinity && a.pod.Status.StartTime != nil:
		// It was admitted before a reboot, and labels do not evict.
	case verdict.Affinity && !fresh:
		return true
	case verdict.Reason != "":
		a.evict(&plan.Eviction{Reason: verdict.Reason, Message: rejectedPrefix + verdict.Message, Rejected: true})
		return false
	case len(verdict.Preempt) > 0:
		for _, victim := range verdict.Preempt {
			l.accounts[victim.UID].evict(&plan.Eviction{
				Reason: admission.PreemptReason, Message: admission.PreemptMessage, Disruption: admission.PreemptConditionMessage,
			})
		}
		return false
	default:
		if now := admission.Check(a.pod, l.holders(nil), node, l.settings.Admission); now.Reason != "" || len(now.Preempt) > 0 {
			return false
		}
	}
	a.admitted, a.resize.Granted = true, a.pod.Generation
	if a.pod != a.desired {
		l.grantResizes()
	}
	return false
}

func (a *account) evict(eviction *plan.Eviction) {
	a.eviction, a.leaving = eviction, true
	a.wake()
}

// evict ends a pod. A second order can only shorten the grace period of the first.
func (l *ledger) evict(uid types.UID, eviction *plan.Eviction) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch a := l.accounts[uid]; {
	case a == nil:
	case a.eviction == nil:
		a.evict(eviction)
	case eviction.Grace != nil && (a.eviction.Grace == nil || *eviction.Grace < *a.eviction.Grace):
		hastened := *a.eviction
		hastened.Grace = eviction.Grace
		a.evict(&hastened)
	}
}

func (l *ledger) refuse(reason, message string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal = nil; reason != "" {
		l.refusal = &plan.Eviction{Reason: reason, Message: rejectedPrefix + message, Rejected: true}
	}
}

// namesakeLingers reports whether an older version of a static pod is still stopping.
func (l *ledger) namesakeLingers(a *account) bool {
	if !podspec.IsStatic(a.pod) {
		return false
	}
	for _, other := range l.accounts {
		if other.leaving && !other.released && podspec.IsStatic(other.pod) && nameOf(other.pod) == nameOf(a.pod) {
			return true
		}
	}
	return false
}

// holders returns the pods that take up room, and pass the filter if there is one.
func (l *ledger) holders(filter func(*account) bool) []*v1.Pod {
	var pods []*v1.Pod
	for _, a := range l.accounts {
		if a.admitted && !a.released && (filter == nil || filter(a)) {
			pods = append(pods, a.pod)
		}
	}
	return pods
}

// leave notes that a pod is on its way out.
func (l *ledger) leave(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.accounts[uid].leaving = true
}

// release frees a pod's room for those that wait.
func (l *ledger) release(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.accounts[uid].released {
		return
	}
	l.accounts[uid].leaving, l.accounts[uid].released = true, true
	l.grantResizes()
	for _, a := range l.accounts {
		if !a.admitted && !a.leaving {
			a.wake()
		}
	}
}

// lingering names the pods that are leaving and still take up room.
func (l *ledger) lingering() []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	var names []string
	for _, pod := range l.holders(func(a *account) bool { return a.leaving }) {
		names = append(names, nameOf(pod).String())
	}
	slices.Sort(names)
	return names
}

func (l *ledger) close(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.accounts, uid)
}

// grantResizes answers each pod that wants other resources than it has.
func (l *ledger) grantResizes() {
	var waiting []*account
	for _, a := range l.accounts {
		if a.pod != a.desired && a.admitted && !a.leaving {
			waiting = append(waiting, a)
		}
	}
	slices.SortFunc(waiting, resizeOrder)
	for _, a := range waiting {
		before := a.resize
		a.resize.Reason, a.resize.Message = admission.Resize(a.desired, l.holders(nil), l.node())
		if fixed := spec.Infeasible(l.settings.Spec, a.pod, a.desired); fixed != "" {
			a.resize.Reason, a.resize.Message = v1.PodReasonInfeasible, fixed
		}
		if a.resize.Reason == "" {
			a.pod, a.resize.Granted = a.desired, a.desired.Generation
		}
		if a.resize != before || a.pod == a.desired {
			a.wake()
		}
	}
}

// resizeOrder puts first the pods that free room, then those of higher priority,
// then Guaranteed ones, then those that have waited longest.
func resizeOrder(a, b *account) int {
	rank := func(a *account) []int64 {
		has := resourcehelper.PodRequests(a.pod, resourcehelper.PodResourcesOptions{})
		wants := resourcehelper.PodRequests(a.desired, resourcehelper.PodResourcesOptions{})
		var grows, unguaranteed int64
		if wants.Cpu().Cmp(*has.Cpu()) > 0 || wants.Memory().Cmp(*has.Memory()) > 0 {
			grows = 1
		}
		if podspec.QOS(a.pod) != v1.PodQOSGuaranteed {
			unguaranteed = 1
		}
		return []int64{grows, -int64(*cmp.Or(a.pod.Spec.Priority, new(int32))), unguaranteed, int64(a.asked)}
	}
	return slices.Compare(rank(a), rank(b))
}

func nameOf(pod *v1.Pod) types.NamespacedName {
	return types.NamespacedName{Namespace: pod.Namespace, Name: pod.Name}
}
