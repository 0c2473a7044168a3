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

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/resources/topology"
	"keelson/internal/podspec"
	"keelson/internal/steps"
)

// Assign gives each of a pod's containers what it lacks. Its error is a *topology.Refusal
// if the pod can never start here; that is never so for a pod that has run.
func (r *Resources) Assign(ctx context.Context, pod *v1.Pod) error {
	job := assignment{Resources: r, pod: pod, ran: hasRun(pod)}
	job.needed = slices.DeleteFunc(slices.Clone(r.local), func(p topology.Provider) bool { return !p.Needs(pod) })
	if r.o.Devices != nil && r.o.Devices.Needs(pod) {
		job.devices = r.o.Devices
		if err := job.devices.Ready(pod); err != nil {
			return err
		}
	}
	err := job.run(ctx)
	if len(job.needed) > 0 {
		if r.mover != nil {
			r.mover.Changed() // the moves overlap the making of the sandbox
		}
		if err == nil && !job.ran {
			return r.save(ctx)
		}
		r.unsaved.Send() // a pod that has run does not wait for the disk
	}
	refusal, refused := errors.AsType[*topology.Refusal](err)
	switch {
	case !refused:
		return err
	case job.ran:
		return errors.New(refusal.Message)
	}
	r.release(pod.UID)
	// A plugin that went away while the pod waited for its turn offers nothing, for now.
	if job.devices != nil && refusal.Reason == topology.ReasonAffinity {
		err = cmp.Or(job.devices.Ready(pod), err)
	}
	if refusal.Reason != topology.ReasonSMT && r.awaitLeaver(pod.UID, job.rivals) {
		return fmt.Errorf("waiting for a pod that is stopping to give back what it holds: %s", refusal.Message)
	}
	return err
}

func hasRun(pod *v1.Pod) bool {
	return slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(s v1.ContainerStatus) bool {
		return s.ContainerID != "" || s.LastTerminationState.Terminated != nil
	})
}

// awaitLeaver reports whether any of a pod's rivals is on its way out, and if so has the pod woken when one has left.
func (r *Resources) awaitLeaver(uid types.UID, rivals []types.UID) bool {
	active := r.o.Pods.Active()
	if !slices.ContainsFunc(rivals, func(rival types.UID) bool { return rival != uid && !topology.Stays(active, rival) }) {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting.Insert(uid)
	return true
}

// An assignment is one try at Assign.
type assignment struct {
	*Resources
	pod *v1.Pod
	ran bool
	// needed are the local providers that the pod needs. devices is nil if it needs none.
	needed  []topology.Provider
	devices Devices
	// rivals held what the pod needs when it failed to get it.
	rivals []types.UID
}

func (a *assignment) run(ctx context.Context) error {
	if a.devices != nil && a.o.Topology != nil {
		// Hints hold only until another pod takes a device. Pods take turns by kind of
		// device, so that a plugin which hangs holds up no pod that has no need of it.
		for _, kind := range slices.Sorted(maps.Keys(a.devices.Hints(a.pod, nil))) {
			done, err := a.kinds.Take(ctx, "the devices of "+kind)
			if err != nil {
				return err
			}
			defer done()
		}
		steps.Report(ctx, "")
	}
	var containers []*v1.Container
	for c, role := range podspec.Containers(a.pod) {
		if role != podspec.Ephemeral {
			containers = append(containers, c)
		}
	}
	if a.o.PodScope {
		return a.give(ctx, nil, containers...)
	}
	for _, c := range containers {
		if err := a.give(ctx, c, c); err != nil {
			return err
		}
	}
	return nil
}

// give serves containers from the NUMA nodes that suit scope, which is nil for the whole pod.
func (a *assignment) give(ctx context.Context, scope *v1.Container, containers ...*v1.Container) error {
	affinity, err := a.giveLocal(ctx, scope, containers)
	for _, c := range containers {
		if err == nil && a.devices != nil {
			err = a.devices.Allocate(ctx, a.pod, c, affinity)
		}
	}
	return err
}

func (a *assignment) giveLocal(ctx context.Context, scope *v1.Container, containers []*v1.Container) (affinity topology.Hint, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	// Read before the hints, so that it has a pod that gives its devices back meanwhile.
	var deviceHolders []types.UID
	if a.devices != nil && a.o.Topology != nil && !a.ran {
		deviceHolders = a.devices.Pods()
	}
	if affinity, err = a.align(scope); err != nil {
		a.rivals = deviceHolders
	}
	for _, c := range containers {
		for _, provider := range a.needed {
			if err == nil {
				err = provider.Allocate(ctx, a.pod, c, affinity)
			}
			if err != nil && a.ran {
				slog.Warn("A container that has run before goes on unpinned", "namespace", a.pod.Namespace, "pod", a.pod.Name, "container", c.Name, "err", err)
				err = nil
			}
		}
	}
	if err != nil {
		a.rivals = append(a.rivals, holders(a.needed)...)
	}
	return affinity, err
}

func (a *assignment) align(scope *v1.Container) (topology.Hint, error) {
	if a.o.Topology == nil {
		return topology.Hint{}, nil
	}
	hints := map[string][]topology.Hint{}
	for _, provider := range a.needed {
		maps.Copy(hints, provider.Hints(a.pod, scope))
	}
	if a.devices != nil {
		maps.Copy(hints, a.devices.Hints(a.pod, scope))
	}
	best, admit := a.o.Topology.Merge(hints)
	if admit || a.ran {
		return best, nil
	}
	whose := "the pod"
	if scope != nil {
		whose = "container " + scope.Name
	}
	return best, topology.Refuse(topology.ReasonAffinity, "Resources cannot be allocated with Topology locality: for %s, %s", whose, describe(hints))
}

// describe says where each resource could come from at best.
func describe(hints map[string][]topology.Hint) string {
	var phrases []string
	for _, name := range slices.Sorted(maps.Keys(hints)) {
		var places []string
		for _, hint := range hints[name] {
			if hint.Preferred && len(places) < 8 {
				places = append(places, fmt.Sprint(hint.Nodes.Nodes()))
			}
		}
		switch {
		case len(places) > 0:
			phrases = append(phrases, name+" fits on NUMA nodes "+strings.Join(places, " or "))
		case len(hints[name]) > 0:
			phrases = append(phrases, "the free "+name+" is scattered over too many NUMA nodes")
		default:
			phrases = append(phrases, "too little "+name+" is free")
		}
	}
	return strings.Join(phrases, "; ")
}
