package status

import (
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/cri"
	"keelson/internal/podspec"
)

func condition(kind v1.PodConditionType, holds bool, reason, message string) v1.PodCondition {
	c := v1.PodCondition{Type: kind, Status: v1.ConditionFalse, Reason: reason, Message: message}
	if holds {
		c.Status = v1.ConditionTrue
	}
	return c
}

// conditions returns the node's conditions for a status that is otherwise complete.
func conditions(status *v1.PodStatus, s *plan.State, resize Resize) []v1.PodCondition {
	terminal := podspec.IsTerminal(status.Phase)
	var all []v1.PodCondition
	if !terminal {
		all = resizeConditions(s, resize)
	} else if s.Eviction != nil && s.Eviction.Disruption != "" {
		all = append(all, condition(v1.DisruptionTarget, true, v1.PodReasonTerminationByKubelet, s.Eviction.Disruption))
	}
	containers := containersReady(status, s.Pod)
	all = append(all,
		readyToStart(s, terminal),
		initialized(status, s),
		ready(containers, s.Pod),
		containers,
		condition(v1.PodScheduled, true, "", ""),
	)
	if podspec.MayRestartAll(s.Pod) {
		all = append(all, allRestarting(s, status.Phase))
	}
	for i := range all {
		c := &all[i]
		c.ObservedGeneration, c.LastTransitionTime = s.Pod.Generation, apiTime(s.Now)
		if c.Type == v1.PodResizeInProgress {
			c.ObservedGeneration = resize.AllocatedGeneration
		}
		if c.Type == v1.AllContainersRestarting {
			c.ObservedGeneration = 0 // as in stock: it follows from an exit, and not from the spec
		}
		if last := podspec.Condition(s.Last.Conditions, c.Type); last != nil && last.Status == c.Status {
			c.LastTransitionTime = last.LastTransitionTime
		}
	}
	return all
}

func readyToStart(s *plan.State, terminal bool) v1.PodCondition {
	message := "pod sandbox is not ready"
	switch {
	case !terminal && readyForContainers(s):
		return condition(v1.PodReadyToStartContainers, true, "", "")
	case len(s.Runtime.Sandboxes) == 0:
		message = "no pod sandbox exists"
	case !terminal && s.Sandbox() != nil:
		message = "the pod's volumes are not mounted yet"
	}
	return condition(v1.PodReadyToStartContainers, false, "PodSandboxNotReady", message)
}

// readyForContainers reports whether a pod has its sandbox and its volumes,
// which may come in either order. A restarted agent has mounted nothing yet,
// so the last condition or a container in the sandbox also counts as proof.
func readyForContainers(s *plan.State) bool {
	sandbox, last := s.Sandbox(), podspec.Condition(s.Last.Conditions, v1.PodReadyToStartContainers)
	return sandbox != nil && (s.Mounted || last != nil && last.Status == v1.ConditionTrue ||
		slices.ContainsFunc(s.Runtime.Containers, func(instance *cri.Container) bool { return instance.SandboxID == sandbox.ID }))
}

func resizeConditions(s *plan.State, resize Resize) (all []v1.PodCondition) {
	if resize.Reason != "" {
		all = append(all, condition(v1.PodResizePending, true, resize.Reason, resize.Message))
	}
	if s.Resizing() {
		var problems []string
		for key, failure := range s.Failures {
			if key.Kind == plan.Resize || key.Kind == plan.SetCgroup {
				problems = append(problems, failure.Message)
			}
		}
		slices.Sort(problems)
		progress := condition(v1.PodResizeInProgress, true, "", strings.Join(problems, "; "))
		if len(problems) > 0 {
			progress.Reason = v1.PodReasonError
		}
		all = append(all, progress)
	}
	return all
}

func initialized(status *v1.PodStatus, s *plan.State) v1.PodCondition {
	if status.Phase == v1.PodSucceeded {
		return condition(v1.PodInitialized, true, "PodCompleted", "")
	}
	// A restart of all containers does not undo it.
	if last := podspec.Condition(s.Last.Conditions, v1.PodInitialized); last != nil && last.Status == v1.ConditionTrue && podspec.MayRestartAll(s.Pod) {
		return condition(v1.PodInitialized, true, "", "")
	}
	var incomplete []string
	for c, role := range podspec.Containers(s.Pod) {
		switch {
		case role == podspec.App && s.Latest(c.Name) != nil:
			return condition(v1.PodInitialized, true, "", "")
		case (role == podspec.Init || role == podspec.Sidecar) && !initDone(plan.ContainerStatus(status, c.Name), role):
			incomplete = append(incomplete, c.Name)
		}
	}
	if len(incomplete) > 0 {
		return condition(v1.PodInitialized, false, "ContainersNotInitialized", fmt.Sprintf("containers with incomplete status: %v", incomplete))
	}
	return condition(v1.PodInitialized, true, "", "")
}

func containersReady(status *v1.PodStatus, pod *v1.Pod) v1.PodCondition {
	switch status.Phase {
	case v1.PodSucceeded:
		return condition(v1.ContainersReady, false, "PodCompleted", "")
	case v1.PodFailed:
		return condition(v1.ContainersReady, false, "PodFailed", "")
	}
	var unready []string
	for c, role := range podspec.Containers(pod) {
		if (role == podspec.App || role == podspec.Sidecar) && !plan.ContainerStatus(status, c.Name).Ready {
			unready = append(unready, c.Name)
		}
	}
	if len(unready) > 0 {
		return condition(v1.ContainersReady, false, "ContainersNotReady", fmt.Sprintf("containers with unready status: %v", unready))
	}
	return condition(v1.ContainersReady, true, "", "")
}

// ready adds the pod's readiness gates to the readiness of its containers.
func ready(containers v1.PodCondition, pod *v1.Pod) v1.PodCondition {
	if containers.Status != v1.ConditionTrue {
		return condition(v1.PodReady, false, containers.Reason, containers.Message)
	}
	var closed []string
	for _, gate := range pod.Spec.ReadinessGates {
		if c := podspec.Condition(pod.Status.Conditions, gate.ConditionType); c == nil {
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		} else if c.Status != v1.ConditionTrue {
			closed = append(closed, fmt.Sprintf("the status of pod readiness gate %q is not \"True\", but %v", gate.ConditionType, c.Status))
		}
	}
	if len(closed) > 0 {
		return condition(v1.PodReady, false, "ReadinessGatesNotReady", strings.Join(closed, ", "))
	}
	return condition(v1.PodReady, true, "", "")
}
