package pod

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/publisher"
	"keelson/internal/kube/kubetest"
	"keelson/internal/podspec"
)

// store replaces the API's pod of a name, or deletes it, and tells the agent.
func (w *world) store(name string, pod *v1.Pod) {
	if pod != nil {
		pod.ResourceVersion = w.nextID()
		if w.lives[pod.UID] == nil {
			w.lives[pod.UID] = &life{latest: map[string]*fakeContainer{}, edited: map[string]bool{}, processes: map[string]int{}, prepared: map[string]time.Time{}}
		}
		w.lives[pod.UID].pod = pod
	}
	w.record(entry{what: "  the API has", subject: name, pod: pod})
	set(w.pods, name, pod)
	if w.agent != nil {
		w.agent.changed = append(w.agent.changed, name)
		w.agent.apiChanged.Send()
	}
}

// remoteCall is a call that must travel to the API server and back.
func remoteCall[R any](ctx context.Context, p *process, r request, effect func() (*R, error)) (*R, error) {
	p.travel(ctx)
	defer p.travel(ctx)
	return call(ctx, p, r, effect)
}

// travel takes as long as one way between the node and the API server.
func (p *process) travel(ctx context.Context) {
	var way time.Duration
	if p.do(func() { way = p.apiDelay / 2 }); way > 0 {
		p.do(func() { p.pending++ })
		p.sleep(ctx, way, nil)
		p.do(func() { p.pending-- })
	}
}

// fakeAPI is the world's API server.
type fakeAPI struct{ *process }

func (a fakeAPI) Pods(string) publisher.API                              { return a }
func (a fakeAPI) Services(context.Context, bool) ([]*v1.Service, error)  { return nil, nil }
func (a fakeAPI) RuntimeHandler(context.Context, string) (string, error) { return "", nil }

func (a fakeAPI) Get(ctx context.Context, name string, _ metav1.GetOptions) (*v1.Pod, error) {
	return remoteCall(ctx, a.process, request{what: "GetPod", subject: name, reads: true}, func() (*v1.Pod, error) {
		if a.pods[name] == nil {
			return nil, apierrors.NewNotFound(v1.Resource("pods"), name)
		}
		return a.pods[name], nil
	})
}

func (a fakeAPI) UpdateStatus(ctx context.Context, pod *v1.Pod, _ metav1.UpdateOptions) (*v1.Pod, error) {
	return remoteCall(ctx, a.process, request{what: "UpdateStatus", subject: string(pod.UID)}, func() (*v1.Pod, error) {
		before := a.pods[pod.Name]
		if before == nil {
			return nil, apierrors.NewNotFound(v1.Resource("pods"), pod.Name)
		} else if before.ResourceVersion != pod.ResourceVersion {
			return nil, apierrors.NewConflict(v1.Resource("pods"), pod.Name, errNotFound)
		}
		return a.storeStatus(before, pod.Status.DeepCopy())
	})
}

func (a fakeAPI) Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, _ metav1.PatchOptions, _ ...string) (*v1.Pod, error) {
	return remoteCall(ctx, a.process, request{what: "PatchStatus", subject: name}, func() (*v1.Pod, error) {
		before := a.pods[name]
		if before == nil {
			return nil, apierrors.NewNotFound(v1.Resource("pods"), name)
		}
		patched, err := kubetest.Patched(before, kind, patch)
		if err != nil {
			return nil, err
		}
		return a.storeStatus(before, &patched.Status)
	})
}

func (a fakeAPI) storeStatus(before *v1.Pod, status *v1.PodStatus) (*v1.Pod, error) {
	a.checkStatus(before, status)
	if name := revived(before, status); name != "" {
		return nil, apierrors.NewBadRequest(name + " may not be transitioned to non-terminated state")
	}
	after := *before
	after.Status = *status
	a.store(before.Name, &after)
	return &after, nil
}

// revived names a container whose end the API server holds to be final, and which a new status denies.
func revived(before *v1.Pod, status *v1.PodStatus) string {
	policy := before.Spec.RestartPolicy
	for c, role := range podspec.Containers(before) {
		was, is := plan.ContainerStatus(&before.Status, c.Name), plan.ContainerStatus(status, c.Name)
		if was == nil || is == nil || was.State.Terminated == nil || is.State.Terminated != nil || role == podspec.Sidecar || podspec.MayRestartAll(before) {
			continue
		}
		// For an init container, the API server looks only at the pod's policy.
		code := was.State.Terminated.ExitCode
		if role == podspec.Init && (policy == v1.RestartPolicyNever || policy == v1.RestartPolicyOnFailure && code == 0) || role != podspec.Init && !runsAgain(before, c.Name, code) {
			return c.Name
		}
	}
	return ""
}

func (a fakeAPI) Delete(ctx context.Context, name string, options metav1.DeleteOptions) error {
	uid := *options.Preconditions.UID
	a.travel(ctx)
	defer a.travel(ctx)
	return act(ctx, a.process, "DeletePod", uid, func() {
		if pod := a.pods[name]; pod != nil && pod.UID == uid {
			if held := a.holdings(uid); held != "" {
				a.violate(noLeak, "pod %s left the API with %s", uid, held)
			}
			a.store(name, nil)
		}
	})
}

// summary describes a pod in a line of a history.
func summary(pod *v1.Pod) string {
	if pod == nil {
		return ""
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s v%d %s %s", pod.UID, pod.Generation, pod.Status.Phase, pod.Status.Reason)
	if pod.DeletionTimestamp != nil {
		text.WriteString(" deleted")
	}
	if pod.Status.StartTime == nil {
		fmt.Fprintf(&text, " restart=%s", pod.Spec.RestartPolicy)
		for c := range podspec.Containers(pod) {
			fmt.Fprintf(&text, " %s%q", c.Name, c.Command)
			if c.RestartPolicy != nil {
				fmt.Fprintf(&text, "(restart=%s, %d rules)", *c.RestartPolicy, len(c.RestartPolicyRules))
			}
		}
	}
	for _, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
		state := fmt.Sprint("ready:", c.Ready)
		if c.State.Waiting != nil {
			state = c.State.Waiting.Reason
		} else if c.State.Terminated != nil {
			state = fmt.Sprint("exit:", c.State.Terminated.ExitCode)
		}
		fmt.Fprintf(&text, " %s#%d=%s", c.Name, c.RestartCount, state)
	}
	return text.String()
}
