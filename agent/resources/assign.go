package resources

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/resources/topology"
	"keelson/internal/podspec"
	"keelson/internal/steps"
)

// Assign allocates what each of a pod's containers still lacks. It returns a *topology.AdmissionError
// if the pod can never start on this node. A pod that has already run is rejected only by the plugins' timeout.
func (r *Resources) Assign(ctx context.Context, pod *v1.Pod) error {
	attempt := assignAttempt{Resources: r, pod: pod, ran: hasRun(pod)}
	attempt.needed = slices.DeleteFunc(slices.Clone(r.local), func(p topology.Provider) bool { return !p.Needs(pod) })
	if r.options.Devices.Needs(pod) {
		attempt.devices = r.options.Devices
		if err := attempt.devices.Ready(pod); err != nil {
			return err
		}
	}
	began := time.Now()
	err := attempt.run(ctx)
	if !attempt.ran {
		r.metrics.podTried(began, err)
	}
	if len(attempt.needed) > 0 {
		r.cpusChanged.Send() // the updates overlap the creation of the sandbox
		if err == nil && !attempt.ran {
			return r.save(ctx)
		}
		r.unsaved.Send() // a pod that has run does not wait for the disk
	}
	rejection, rejected := errors.AsType[*topology.AdmissionError](err)
	switch {
	case !rejected:
		return err
	case attempt.ran:
		return errors.New(rejection.Message)
	}
	r.release(pod.UID)
	// A plugin that disconnected while this pod waited for the lock offers no devices. Wait for it instead.
	if attempt.devices != nil && rejection.Reason == topology.ReasonAffinity {
		err = cmp.Or(attempt.devices.Ready(pod), err)
	}
	if rejection.Reason != topology.ReasonSMT && r.waitForTerminating(pod.UID, attempt.owners) {
		return fmt.Errorf("waiting for a pod that is stopping to give back what it holds: %s", rejection.Message)
	}
	return err
}

func hasRun(pod *v1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(s v1.ContainerStatus) bool {
		return s.ContainerID != "" || s.LastTerminationState.Terminated != nil
	})
}

// waitForTerminating reports whether any of the other pods in owners is terminating. If so, it
// arranges for the pod to be refreshed when a pod's resources are freed.
func (r *Resources) waitForTerminating(uid types.UID, owners []types.UID) bool {
	active := r.options.Pods.Active()
	if !slices.ContainsFunc(owners, func(owner types.UID) bool { return owner != uid && topology.IsTerminating(active, owner) }) {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting.Insert(uid)
	return true
}

// An assignAttempt is the state of one call of Assign.
type assignAttempt struct {
	*Resources
	pod *v1.Pod
	ran bool
	// needed are the local providers that the pod needs. devices is nil if it needs none.
	needed  []topology.Provider
	devices Devices
	// owners are the pods that held the needed resources when the allocation failed.
	owners []types.UID
}

func (a *assignAttempt) run(ctx context.Context) error {
	if a.devices != nil && a.options.Topology != nil {
		// Hints are valid only until another pod takes a device. There is one lock for each resource
		// name, so that a hung plugin blocks only the pods that need it.
		for _, name := range slices.Sorted(maps.Keys(a.devices.Hints(a.pod, nil))) {
			unlock, err := a.deviceLocks.Lock(ctx, "the devices of "+name)
			if err != nil {
				return err
			}
			defer unlock()
		}
		steps.Report(ctx, "")
	}
	var containers []*v1.Container
	for c, role := range podspec.Containers(a.pod) {
		if role != podspec.Ephemeral {
			containers = append(containers, c)
		}
	}
	if a.options.PodScope {
		return a.allocate(ctx, nil, containers...)
	}
	for _, c := range containers {
		if err := a.allocate(ctx, c, c); err != nil {
			return err
		}
	}
	return nil
}

// allocate serves containers from the NUMA nodes that suit scope: one container, or nil for the whole pod.
func (a *assignAttempt) allocate(ctx context.Context, scope *v1.Container, containers ...*v1.Container) error {
	affinity, err := a.allocateLocal(ctx, scope, containers)
	for _, c := range containers {
		if err == nil && a.devices != nil {
			err = a.devices.Allocate(ctx, a.pod, c, affinity)
		}
	}
	return err
}

func (a *assignAttempt) allocateLocal(ctx context.Context, scope *v1.Container, containers []*v1.Container) (affinity topology.Hint, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// Read before the hints, so that it includes a pod that frees its devices in between.
	var deviceHolders []types.UID
	if a.devices != nil && a.options.Topology != nil && !a.ran {
		deviceHolders = a.devices.Pods()
	}
	if affinity, err = a.align(scope); err != nil {
		a.owners = deviceHolders
	}
	if !a.ran {
		a.metrics.alignmentTried(scope, affinity, err)
	}
	for _, c := range containers {
		for _, provider := range a.needed {
			if err == nil {
				if err = provider.Allocate(ctx, a.pod, c, affinity); !a.ran {
					a.metrics.containerTried(provider, a.pod, c, err)
				}
			}
			if err != nil && a.ran {
				slog.Warn("A container that has run before goes on unpinned", "namespace", a.pod.Namespace, "pod", a.pod.Name, "container", c.Name, "err", err)
				err = nil
			}
		}
	}
	if err != nil {
		a.owners = append(a.owners, holders(a.needed)...)
	}
	return affinity, err
}

func (a *assignAttempt) align(scope *v1.Container) (topology.Hint, error) {
	if a.options.Topology == nil {
		return topology.Hint{}, nil
	}
	hints := map[string][]topology.Hint{}
	for _, provider := range a.needed {
		maps.Copy(hints, provider.Hints(a.pod, scope))
	}
	if a.devices != nil {
		maps.Copy(hints, a.devices.Hints(a.pod, scope))
	}
	best, admit := a.options.Topology.Merge(hints)
	if admit || a.ran {
		return best, nil
	}
	whose := "the pod"
	if scope != nil {
		whose = "container " + scope.Name
	}
	return best, topology.Reject(topology.ReasonAffinity, "Resources cannot be allocated with Topology locality: for %s, %s", whose, describeHints(hints))
}

// describeHints explains, for the rejection message, on which NUMA nodes each resource would fit.
func describeHints(hints map[string][]topology.Hint) string {
	var phrases []string
	for _, name := range slices.Sorted(maps.Keys(hints)) {
		var masks []string
		for _, hint := range hints[name] {
			if hint.Preferred && len(masks) < 8 {
				masks = append(masks, fmt.Sprint(hint.Nodes.Nodes()))
			}
		}
		switch {
		case len(masks) > 0:
			phrases = append(phrases, name+" fits on NUMA nodes "+strings.Join(masks, " or "))
		case len(hints[name]) > 0:
			phrases = append(phrases, "the free "+name+" is scattered over too many NUMA nodes")
		default:
			phrases = append(phrases, "too little "+name+" is free")
		}
	}
	return strings.Join(phrases, "; ")
}
