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
	// Preferred says that no fewer nodes would do, even on an idle machine.
	Preferred bool
}

// Hints lists the subsets of a machine's nodes that can meet a request now. Those are
// preferred that have as few nodes as the smallest that could if it were idle.
func Hints(machine Mask, couldIdle, canNow func(Mask) bool) []Hint {
	hints, fewest := []Hint{}, machine.Count()
	for nodes := range machine.Subsets() {
		if !couldIdle(nodes) {
			continue
		}
		if fewest = min(fewest, nodes.Count()); canNow(nodes) {
			hints = append(hints, Hint{Nodes: nodes})
		}
	}
	for i := range hints {
		hints[i].Preferred = hints[i].Nodes.Count() == fewest
	}
	return hints
}

// Stays reports whether a pod is among the active ones, and is not about to give back what it holds.
func Stays(active []*v1.Pod, uid types.UID) bool {
	return slices.ContainsFunc(active, func(pod *v1.Pod) bool {
		return pod.UID == uid && pod.DeletionTimestamp == nil && !podspec.IsTerminal(pod.Status.Phase)
	})
}

// A Provider gives containers something that belongs to NUMA nodes. Calls for
// different pods may run at the same time.
type Provider interface {
	// Needs reports whether a pod asks for anything. It is quick.
	Needs(pod *v1.Pod) bool
	// Hints lists, by resource, where a container's request could be met, or the whole
	// pod's if c is nil. A resource that may come from anywhere is left out, and
	// one that cannot be had has an empty list. What is already held counts as the
	// only choice. It does no I/O.
	Hints(pod *v1.Pod, c *v1.Container) map[string][]Hint
	// Allocate gives a container its share, from affinity's nodes as far as it can, unless
	// it has one. Containers come in order, init containers first. Any error but a *Refusal is retried.
	Allocate(ctx context.Context, pod *v1.Pod, c *v1.Container, affinity Hint) error
	// Apply puts a container's share in its configuration. It is called for every container of every pod.
	Apply(ctx context.Context, pod *v1.Pod, c *v1.Container, config *rt.ContainerConfig) error
	// Free takes back all that a pod holds.
	Free(uid types.UID)
	// Pods lists the pods that hold anything.
	Pods() []types.UID
}

// The reasons for which a pod is refused.
const (
	ReasonAffinity   = "TopologyAffinityError"
	ReasonSMT        = "SMTAlignmentError"
	ReasonUnexpected = "UnexpectedAdmissionError"
)

// A Refusal is an error that fails a pod as rejected by the node.
type Refusal struct {
	Reason, Message string
}

// Refuse returns a *Refusal.
func Refuse(reason, format string, args ...any) error {
	return &Refusal{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

func (r *Refusal) Error() string { return r.Message }

// Refusal returns what the pod's status says.
func (r *Refusal) Refusal() (reason, message string) { return r.Reason, r.Message }
