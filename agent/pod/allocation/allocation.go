// Package allocation tracks which pods are admitted to the node, and with which resources. It admits,
// preempts and resizes under one lock and with no I/O.
// Stock's counterpart is the allocation manager.
package allocation

import (
	"cmp"
	"slices"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/admission"
	"keelson/agent/pod/plan"
	"keelson/agent/pod/status"
	"keelson/cri/spec"
	"keelson/internal/gates"
	"keelson/internal/podspec"
)

// Config is what an Allocator decides by. Its functions are called under the allocator's lock, and must not block.
type Config struct {
	Policy admission.Policy
	Spec   spec.Node
	Gates  gates.Set
	Node   func() *v1.Node
	// Checkpointed returns what an earlier agent had recorded for a container, or for "" at pod level, or nil.
	Checkpointed func(uid types.UID, container string) (allocated, actuated *v1.ResourceRequirements)
	// RejectAll returns nil unless the node takes no new pod at all, as during its shutdown.
	RejectAll func() *plan.Eviction
}

// An Allocator holds the allocation of each pod on the node.
type Allocator struct {
	config Config

	mu   sync.Mutex
	pods map[types.UID]*entry
	// These are indexes of pods, and only reindex changes them. allocated are admitted and not released, and
	// active are admitted and not terminating. pending wait for admission or for a resize.
	allocated, active admission.AdmittedPods
	pending           map[types.UID]*entry
	resizeCount       int
}

// A Result is what the allocator has decided for one pod.
type Result struct {
	// Pod is the newest spec, with the resources that are allocated to it.
	Pod      *v1.Pod
	Admitted bool
	Eviction *plan.Eviction
	Resize   status.Resize
}

type entry struct {
	Result
	desired *v1.Pod
	wake    func()
	// terminating is true of a pod that is going to release its resources, and released once it has.
	terminating, released bool
	// resizeSeq orders the pending resizes by their arrival.
	resizeSeq int
}

// New returns an allocator with no pods.
func New(config Config) *Allocator {
	return &Allocator{config: config, pods: map[types.UID]*entry{}, pending: map[types.UID]*entry{}}
}

// reindex must follow each change to an entry. The indexes save a decision on one pod from reading all pods.
func (a *Allocator) reindex(e *entry) {
	uid := e.Pod.UID
	set := func(pods *admission.AdmittedPods, belongs bool) {
		if belongs {
			pods.Set(e.Pod)
		} else {
			pods.Remove(uid)
		}
	}
	set(&a.allocated, e.Admitted && !e.released)
	set(&a.active, e.Admitted && !e.terminating)
	if !e.terminating && (!e.Admitted || e.Pod != e.desired) {
		a.pending[uid] = e
	} else {
		delete(a.pending, uid)
	}
}

// Add starts to track a pod. One that is already running is not admitted again. One that has ever run keeps the
// resources that its status, or else the checkpoint, shows. wake is called when its Result changes, or its
// admission is worth another try.
func (a *Allocator) Add(pod *v1.Pod, running bool, wake func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := &entry{desired: pod, wake: wake}
	e.Admitted, e.terminating, e.Resize.AllocatedGeneration = running, isTerminating(pod), pod.Generation
	_, podLevel := a.config.Checkpointed(pod.UID, "")
	e.Pod = withResources(pod, status.PodLevelResources(pod, &pod.Status, podLevel), func(name string) *v1.ResourceRequirements {
		checkpointed, _ := a.config.Checkpointed(pod.UID, name)
		return cmp.Or(status.OwnResources(pod, &pod.Status, name), checkpointed)
	})
	a.pods[pod.UID] = e
	a.reindex(e)
}

func isTerminating(pod *v1.Pod) bool {
	return pod.DeletionTimestamp != nil || podspec.IsTerminal(pod.Status.Phase)
}

// Get returns the result for a pod, which is zero if the pod is unknown.
func (a *Allocator) Get(uid types.UID) Result {
	a.mu.Lock()
	defer a.mu.Unlock()
	if e := a.pods[uid]; e != nil {
		result := e.Result
		result.Resize.Desired = e.desired
		return result
	}
	return Result{}
}

func (a *Allocator) setEviction(e *entry, eviction *plan.Eviction) {
	e.Eviction, e.terminating = eviction, true
	a.reindex(e)
	e.wake()
}

// Evict makes a pod terminate. A second call can only shorten the grace period of the first.
func (a *Allocator) Evict(uid types.UID, eviction *plan.Eviction) {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch e := a.pods[uid]; {
	case e == nil:
	case e.Eviction == nil:
		a.setEviction(e, eviction)
	case eviction.Grace != nil && (e.Eviction.Grace == nil || *eviction.Grace < *e.Eviction.Grace):
		shortened := *e.Eviction
		shortened.Grace = eviction.Grace
		a.setEviction(e, &shortened)
	}
}

// MarkTerminating records that a pod is going to release its
// resources. New pods then wait for those, and are not rejected.
func (a *Allocator) MarkTerminating(uid types.UID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.pods[uid]
	e.terminating = true
	a.reindex(e)
}

// Release frees a pod's resources for pending pods and resizes.
func (a *Allocator) Release(uid types.UID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.pods[uid]
	if e.released {
		return
	}
	e.terminating, e.released = true, true
	a.reindex(e)
	a.allocateResizes(podTerminated)
	for _, waiting := range a.pending {
		if !waiting.Admitted {
			waiting.wake()
		}
	}
}

// Terminating names the pods that are terminating and have not released their resources.
func (a *Allocator) Terminating() (names []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, e := range a.pods {
		if e.Admitted && e.terminating && !e.released {
			names = append(names, podspec.Name(e.Pod).String())
		}
	}
	slices.Sort(names)
	return names
}

// Remove forgets a pod.
func (a *Allocator) Remove(uid types.UID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	e := a.pods[uid]
	e.terminating, e.released = true, true
	a.reindex(e)
	delete(a.pods, uid)
}
