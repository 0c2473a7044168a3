package topology

import (
	"context"
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// A Hint is a set of NUMA nodes that could meet a request. With no nodes it means any.
type Hint struct {
	Nodes Mask
	// Preferred means that the request needs this many NUMA nodes even on an idle machine.
	Preferred bool
}

// Hints lists the subsets of a machine's NUMA nodes that fit a request now. fewest is the size of
// the smallest subset that would fit it on an idle machine, and hints of that size are preferred.
func Hints(machine Mask, fitsIdle, fitsNow func(Mask) bool) (hints []Hint, fewest int) {
	hints, fewest = []Hint{}, machine.Count()
	for nodes := range machine.Subsets() {
		if !fitsIdle(nodes) {
			continue
		}
		if fewest = min(fewest, nodes.Count()); fitsNow(nodes) {
			hints = append(hints, Hint{Nodes: nodes})
		}
	}
	for i := range hints {
		hints[i].Preferred = hints[i].Nodes.Count() == fewest
	}
	return hints, fewest
}

// A Provider allocates a resource that has NUMA locality, like stock's HintProvider. Calls for
// different pods may run at the same time.
type Provider interface {
	// Needs reports whether a pod requests any of the resource. It does no I/O.
	Needs(pod *v1.Pod) bool
	// Hints lists, by resource name, where a container's request fits, or the whole pod's if c is
	// nil. A resource with no NUMA preference is left out, and one that fits nowhere has an empty
	// list. An existing allocation is the only choice. It does no I/O.
	Hints(pod *v1.Pod, c *v1.Container) map[string][]Hint
	// Allocate allocates to a container that has no allocation yet, from affinity's nodes as far as it
	// can. Containers come in order, init containers first. Any error but an *AdmissionError is retried.
	Allocate(ctx context.Context, pod *v1.Pod, c *v1.Container, affinity Hint) error
	// Apply adds a container's allocation to its configuration. It is called for every container of every pod.
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	// Free releases all that a pod holds.
	Free(uid types.UID)
	// Pods lists the pods that hold anything.
	Pods() []types.UID
}

// The status reasons of a rejected pod. They are stock's.
const (
	ReasonAffinity   = "TopologyAffinityError"
	ReasonSMT        = "SMTAlignmentError"
	ReasonUnexpected = "UnexpectedAdmissionError"
)

// An AdmissionError rejects a pod: its phase becomes Failed, with this reason and message.
type AdmissionError struct {
	Reason, Message string
}

// Reject returns an *AdmissionError.
func Reject(reason, format string, args ...any) error {
	return &AdmissionError{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func (e *AdmissionError) Error() string { return e.Message }

// Refusal returns the reason and the message for the pod's status.
func (e *AdmissionError) Refusal() (reason, message string) { return e.Reason, e.Message }

// Pods are the node's pods.
type Pods interface {
	// Active lists the pods that may hold resources, each with the agent's latest status.
	Active() []*v1.Pod
	// Refresh wakes a waiting pod, so that it tries again.
	Refresh(uid types.UID)
}

// IsTerminating reports whether a pod is about to free its resources: it is deleted, finished or no longer active.
func IsTerminating(active []*v1.Pod, uid types.UID) bool {
	return !slices.ContainsFunc(active, func(pod *v1.Pod) bool {
		return pod.UID == uid && pod.DeletionTimestamp == nil && !podspec.IsTerminal(pod.Status.Phase)
	})
}
