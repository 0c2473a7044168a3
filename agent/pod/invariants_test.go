package pod

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/pod/actions"
	"keelson/agent/pod/plan"
	"keelson/internal/podspec"
)

// The invariants. test/suites/planted knows them by these names.
const (
	oneInstance      = "one instance"
	startOrder       = "start order"
	stopOrder        = "stop order"
	countsRise       = "restart counts"
	endsAreFinal     = "final phases"
	heldWhileRunning = "held while running"
	justCause        = "just cause"
	converges        = "convergence"
	noLeak           = "no leak"
	atMostOnce       = "at most once"
	unreadyOnStop    = "not ready when stopped"
	filesPresent     = "files present"
	exactValues      = "exact values"
	statusArrives    = "status arrives"
	othersKept       = "other writers"
	restartOfAll     = "restart of all"
)

// A life is what the world knows of one pod, also after the API has lost it.
type life struct {
	pod *v1.Pod
	// latest holds the instance of each container that was started last.
	latest map[string]*fakeContainer
	// edited holds the containers whose spec has changed in a way that restarts them.
	edited map[string]bool
	// safe is true if the node has been given no cause to evict it.
	safe bool
	// processes counts those that each container has had, whatever the runtime says.
	processes map[string]int
	// prepared holds when each container's volumes were last asked for, and tidied when the pod's files were last removed.
	prepared map[string]time.Time
	tidied   time.Time
	// losesCgroup is true if its cgroup is to be removed when it is next empty.
	losesCgroup bool
}

func (w *world) running(uid types.UID) (runs []*fakeContainer) {
	for _, c := range w.containers {
		if c.uid() == uid && c.running() {
			runs = append(runs, c)
		}
	}
	return runs
}

func (w *world) inAPI(pod *v1.Pod) bool { return w.pods[pod.Name] == pod }

func (w *world) checkSandbox(s *fakeSandbox) {
	for _, other := range w.sandboxes {
		if other.uid() == s.uid() && other.ready() && !w.late {
			w.violate(oneInstance, "%s was made beside %s", s.Id, other.Id)
		}
	}
}

// checkStart checks, and then records, the start of a container.
func (w *world) checkStart(c *fakeContainer) {
	uid, life := c.uid(), w.lives[c.uid()]
	pod, previous := life.pod, life.latest[c.name()]
	own, role := podspec.Container(pod, c.name())
	if previous.running() {
		w.violate(oneInstance, "%s was started beside %s", c.Id, previous.Id)
	}
	if !w.mounted[uid] || w.cgroups[uid] == nil || pod.Labels[deviceLabel] != "" && !w.devices[uid] {
		w.violate(heldWhileRunning, "%s was started with only %s", c.Id, w.holdings(uid))
	}
	if podspec.IsTerminal(pod.Status.Phase) && !w.late {
		w.violate(endsAreFinal, "%s was started in a pod that is %s", c.Id, pod.Status.Phase)
	}
	if slices.Contains(w.triggers(uid), previous) && !w.late {
		w.violate(restartOfAll, "%s was started alone after %s", c.Id, previous.Id)
	}
	// Only its log and the status record the restart count of an instance that was removed.
	if previous != nil && c.Metadata.Attempt <= previous.Metadata.Attempt && (!previous.superseded || life.tidied.IsZero()) {
		w.violate(countsRise, "%s was started after %s", c.Id, previous.Id)
	}
	if previous != nil && !previous.signalled && !previous.superseded && !life.edited[c.name()] && !previous.suspect && previous.sandbox.ready() && !runsAgain(pod, c.name(), previous.ExitCode) {
		w.violate(justCause, "%s was started although %s had ended for good", c.Id, previous.Id)
	}

	before := true
	for other, otherRole := range podspec.Containers(pod) {
		switch {
		case role == podspec.Ephemeral || otherRole == podspec.Ephemeral:
		case other == own:
			before = false
		case before && otherRole != podspec.App && !c.sandbox.passed[other.Name]:
			w.violate(startOrder, "%s was started before %s had had its turn", c.Id, other.Name)
		case !before && role == podspec.Init && c.sandbox.begun[other.Name]:
			w.violate(startOrder, "%s was started after %s", c.Id, other.Name)
		}
	}
	life.latest[c.name()], c.sandbox.begun[c.name()] = c, true
	if role == podspec.Sidecar && own.StartupProbe == nil {
		c.sandbox.passed[c.name()] = true
	}
}

// countProcess checks, and then records, that a container's process has begun.
func (w *world) countProcess(c *fakeContainer) {
	life := w.lives[c.uid()]
	own, role := podspec.Container(life.pod, c.name())
	// A new sandbox needs its init containers again. checkStart judges what a rule restarts.
	again := role == podspec.Init && life.pod.Spec.RestartPolicy != v1.RestartPolicyNever || len(own.RestartPolicyRules) > 0
	once := role == podspec.Ephemeral || policyOf(life.pod, own) == v1.RestartPolicyNever && !again
	if life.processes[c.name()]++; once && life.processes[c.name()] > 1 && !life.edited[c.name()] {
		w.violate(atMostOnce, "%s is a second run", c.Id)
	}
}

// checkFiles judges what a container starts on. No agent can notice a removal in the course of one start.
func (p *process) checkFiles(c *fakeContainer) {
	life := p.lives[c.uid()]
	prepared := life.prepared[c.name()]
	if life.tidied.IsZero() || p.late || !life.tidied.Before(prepared) && !life.tidied.Before(p.launched) {
		return
	}
	if prepared.Before(life.tidied) {
		p.violate(filesPresent, "%s was started on volumes that had been emptied", c.Id)
	}
	for _, mount := range append(slices.Clip(c.Mounts), &rt.Mount{HostPath: filepath.Dir(c.LogPath)}) {
		if _, err := os.Lstat(mount.HostPath); errors.Is(err, fs.ErrNotExist) {
			p.violate(filesPresent, "%s was started without %s", c.Id, mount.HostPath)
		}
	}
}

// checkValues judges the variables of a new container.
func (w *world) checkValues(c *fakeContainer, env map[string]string) {
	if hostIP, has := env["HOST_IP"]; has && (hostIP == "" || env["A"] != env["B"] || !utf8.ValidString(env["SECRET"])) {
		w.violate(exactValues, "%s was given %q", c.Id, env)
	}
}

// checkUnready checks what the agent says of a container that it signals.
func (p *process) checkUnready(c *fakeContainer) {
	pod := p.lives[c.uid()].pod
	if w := p.workers.worker(pod.UID); w != nil && p.inAPI(pod) && pod.DeletionTimestamp == nil && !p.late && !p.crashed {
		if shown := plan.ContainerStatus(&w.snapshot.Load().pod.Status, c.name()); shown != nil && shown.Ready && plan.RuntimeID(shown.ContainerID) == c.Id {
			p.violate(unreadyOnStop, "%s was signalled while its status said ready", c.Id)
		}
	}
}

// checkHooked judges a status that shows a container as ready. One whose hook has failed may be so again after a crash.
func (w *world) checkHooked(pod *v1.Pod, shown *v1.ContainerStatus) {
	c, life := find(w.containers, plan.RuntimeID(shown.ContainerID)), w.lives[pod.UID]
	own, _ := podspec.Container(pod, shown.Name)
	if shown.Ready && c != nil && actions.HasPostStart(own) && own.Lifecycle.PostStart.Exec != nil && !c.hooked && !c.suspect && life.tidied.IsZero() {
		w.violate(startOrder, "%s is ready, and has not had its postStart hook", c.Id)
	}
}

// checkStaysUnready judges the status of a container that is being stopped for its liveness probe, which no crash excuses.
func (w *world) checkStaysUnready(pod *v1.Pod, shown *v1.ContainerStatus) {
	c, life := find(w.containers, plan.RuntimeID(shown.ContainerID)), w.lives[pod.UID]
	if !c.running() || !c.sick || !c.signalled || !life.tidied.IsZero() ||
		!life.safe || life.edited[c.name()] || !c.sandbox.ready() || pod.DeletionTimestamp != nil || pod.Spec.ActiveDeadlineSeconds != nil {
		return
	}
	if c.shownStopping && shown.Ready {
		w.violate(unreadyOnStop, "%s became ready again while it was being stopped", c.Id)
	}
	c.shownStopping = !shown.Ready
}

func policyOf(pod *v1.Pod, c *v1.Container) v1.RestartPolicy {
	if c.RestartPolicy != nil {
		return v1.RestartPolicy(*c.RestartPolicy)
	}
	return pod.Spec.RestartPolicy
}

// runsAgain knows the rules that the simulation's containers may have: to restart all, or to restart after any failure.
func runsAgain(pod *v1.Pod, name string, code int32) bool {
	c, role := podspec.Container(pod, name)
	ruled := slices.ContainsFunc(c.RestartPolicyRules, func(r v1.ContainerRestartRule) bool { return r.Action == v1.ContainerRestartRuleActionRestart })
	switch policy := policyOf(pod, c); {
	case restartsAll(c, code), role == podspec.Sidecar, role == podspec.App && policy == v1.RestartPolicyAlways:
		return true
	default:
		return role != podspec.Ephemeral && (policy != v1.RestartPolicyNever || ruled) && code != 0
	}
}

// mayEndAs reports whether the policies of a pod and its containers let it come to a phase by itself.
func mayEndAs(pod *v1.Pod, phase v1.PodPhase) bool {
	mayFail, maySucceed := pod.Spec.RestartPolicy == v1.RestartPolicyNever, true
	for c, role := range podspec.Containers(pod) {
		mayFail = mayFail || role != podspec.Ephemeral && !runsAgain(pod, c.Name, 143)
		maySucceed = maySucceed && (role != podspec.App || !runsAgain(pod, c.Name, 0))
	}
	return phase == v1.PodFailed && mayFail || phase == v1.PodSucceeded && maySucceed
}

// checkStop judges a signal to a running container.
func (p *process) checkStop(c *fakeContainer, grace time.Duration) {
	life := p.lives[c.uid()]
	pod := life.pod
	if c.suspect || c.signalled || life.edited[c.name()] || p.late || len(p.triggers(pod.UID)) > 0 {
		return
	}
	own, role := podspec.Container(pod, c.name())
	if role == podspec.App && p.inAPI(pod) && pod.DeletionTimestamp == nil && pod.Spec.ActiveDeadlineSeconds == nil && life.safe && c.sandbox.ready() && !c.unforeseen {
		p.violate(justCause, "%s was stopped", c.Id)
	}
	// Order yields when the grace period is over, and is unknown to an agent that never had the spec.
	if role != podspec.Sidecar || grace <= minGracePeriod || !p.inAPI(pod) && !p.knows[pod.UID] {
		return
	}
	after := false
	for other, otherRole := range podspec.Containers(pod) {
		if run := life.latest[other.Name]; after && otherRole != podspec.Ephemeral && run.running() && !run.unforeseen {
			p.violate(stopOrder, "%s was signalled while %s ran", c.Id, run.Id)
		}
		after = after || other == own
	}
}

// checkKill judges the loss of a running container with its sandbox, or by its removal.
func (w *world) checkKill(c *fakeContainer) {
	if !w.late && !c.unforeseen {
		w.violate(heldWhileRunning, "%s was removed, or lost its sandbox, while it ran", c.Id)
	}
}

func (w *world) checkFree(uid types.UID, what string) {
	for _, c := range w.running(uid) {
		w.violate(heldWhileRunning, "%s lost its %s while it ran", c.Id, what)
	}
}

// checkStatus judges a status that is about to replace a pod's.
func (w *world) checkStatus(pod *v1.Pod, status *v1.PodStatus) {
	if podspec.IsTerminal(pod.Status.Phase) && status.Phase != pod.Status.Phase {
		w.violate(endsAreFinal, "%s went from %s to %s", pod.UID, pod.Status.Phase, status.Phase)
	}
	if status.Phase == v1.PodSucceeded {
		w.checkSuccess(pod)
	}
	if theirs := otherCondition(&pod.Status); theirs != otherCondition(status) {
		w.violate(othersKept, "%s lost another writer's condition %q", pod.UID, theirs)
	}
	for i := range status.ContainerStatuses {
		shown := &status.ContainerStatuses[i]
		if id := plan.RuntimeID(shown.ContainerID); id != "" && !strings.HasPrefix(id, string(pod.UID)+".") {
			w.violate(othersKept, "%s was given the status of %s", pod.UID, id)
		}
		w.checkStaysUnready(pod, shown)
		w.checkHooked(pod, shown)
	}
	for _, c := range w.running(pod.UID) {
		if podspec.IsTerminal(status.Phase) && !c.unforeseen {
			w.violate(endsAreFinal, "%s became %s while %s ran", pod.UID, status.Phase, c.Id)
		}
	}
	for c := range podspec.Containers(pod) {
		was, is := plan.ContainerStatus(&pod.Status, c.Name), plan.ContainerStatus(status, c.Name)
		if was != nil && was.RestartCount > 0 && (is == nil || is.RestartCount < was.RestartCount) {
			w.violate(countsRise, "that of %s/%s fell from %d", pod.UID, c.Name, was.RestartCount)
		}
	}
}

// holdings lists what a pod holds that one that has ended must not.
func (w *world) holdings(uid types.UID) string {
	var held []string
	add := func(what string, has bool) {
		if has {
			held = append(held, what)
		}
	}
	add("volumes", w.mounted[uid])
	add("a cgroup", w.cgroups[uid] != nil)
	add("a device", w.devices[uid])
	add("running containers", len(w.running(uid)) > 0)
	return strings.Join(held, ", ")
}

// unsettled says how a pod in the API differs from what it should come to, or "" if it does not.
func (w *world) unsettled(pod *v1.Pod) string {
	status, life := &pod.Status, w.lives[pod.UID]
	live := slices.ContainsFunc(w.sandboxes, func(s *fakeSandbox) bool { return s.uid() == pod.UID && s.Network != nil })
	switch held := w.holdings(pod.UID); {
	case pod.DeletionTimestamp != nil:
		return "is not gone"
	case status.ObservedGeneration != pod.Generation:
		return "has a status of an older spec"
	case podspec.IsTerminal(status.Phase) && (held != "" || live):
		return "has ended, and holds a network or " + held
	case status.Reason == "" && podspec.IsTerminal(status.Phase) && !mayEndAs(pod, status.Phase):
		return "has ended against its restart policy"
	case podspec.IsTerminal(status.Phase):
		return ""
	case status.Phase != v1.PodRunning:
		return "does not run"
	case pod.Spec.ActiveDeadlineSeconds != nil:
		return "has not met its deadline"
	}

	deferred := slices.ContainsFunc(status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodResizePending })
	if !deferred && (w.cgroups[pod.UID] == nil || !plan.SamePodSize(w.cgroups[pod.UID], pod)) {
		return "has a cgroup of another size"
	}
	working := false
	for c, role := range podspec.Containers(pod) {
		shown := plan.ContainerStatus(status, c.Name)
		if w.givenUp(shown) {
			continue
		}
		var runs []*fakeContainer
		for _, run := range w.containers {
			if run.uid() == pod.UID && run.name() == c.Name && run.State != rt.ContainerState_CONTAINER_CREATED {
				runs = append(runs, run)
			}
		}
		if len(runs) == 0 || len(runs) > 2 || shown == nil {
			return fmt.Sprintf("has %d runs of %s, or no status of it", len(runs), c.Name)
		}
		run := runs[len(runs)-1]
		if life.latest[c.Name].running() {
			run = life.latest[c.Name]
		}
		if problem := unsettledRun(pod, c, role, run, shown, deferred); problem != "" {
			return run.Id + " " + problem
		}
		working = working || role == podspec.App && run.running()
	}
	if !working {
		return "has run its course"
	}
	return ""
}

// givenUp reports whether a status shows, as failed, a container that the runtime still lists as created.
func (w *world) givenUp(shown *v1.ContainerStatus) bool {
	if shown == nil || shown.State.Terminated == nil || shown.State.Terminated.Reason != plan.LostReason {
		return false
	}
	c := find(w.containers, plan.RuntimeID(shown.ContainerID))
	return c != nil && c.State == rt.ContainerState_CONTAINER_CREATED
}

func unsettledRun(pod *v1.Pod, c *v1.Container, role podspec.Role, run *fakeContainer, shown *v1.ContainerStatus, deferred bool) string {
	switch {
	case plan.RuntimeID(shown.ContainerID) != run.Id || shown.RestartCount != int32(run.Metadata.Attempt):
		return "is not the run in the status"
	case !run.running() && runsAgain(pod, c.Name, run.ExitCode):
		return "has no successor"
	case !run.running() && (shown.State.Terminated == nil || shown.State.Terminated.ExitCode != run.ExitCode):
		return "is not shown as it ended"
	case !run.running():
		return ""
	case run.lasts > 0 || run.sick || !run.sandbox.ready() || run.Image.GetImage() != c.Image:
		return "has yet to end"
	case shown.State.Running == nil || !shown.Ready && role != podspec.Ephemeral:
		return "is not shown as ready"
	case !deferred && run.shares != max(2, c.Resources.Requests.Cpu().MilliValue()*1024/1000):
		return fmt.Sprintf("has %d CPU shares, and asks for %s", run.shares, c.Resources.Requests.Cpu())
	}
	return ""
}
