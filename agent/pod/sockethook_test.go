package pod

import (
	"errors"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/actions"
)

// fakeHook is the world's socket hook.
type fakeHook struct{ *world }

func (h fakeHook) Exempt(namespace string) (err error) {
	h.do(func() {
		if err = h.hookFault; err == nil {
			h.exempt = namespace
		}
	})
	return err
}

func (r *rig) createWithSocketHook(value string, hostNetwork bool) {
	r.stop()
	r.create("p", v1.RestartPolicyAlways, func(s *v1.PodSpec) { s.HostNetwork = hostNetwork }, program("app", 0, 0))
	if value != "" {
		r.pods["p"].Annotations = map[string]string{actions.SocketHookAnnotation: value}
	}
	r.start(true)
	time.Sleep(time.Minute)
}

func TestNoContainerStartsUntilItsPodHasOptedOut(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.do(func() { r.hookFault = errors.New("no room") })
		r.createWithSocketHook("false", false)
		r.do(func() {
			waiting := r.pods["p"].Status.ContainerStatuses[0].State.Waiting
			if len(r.starts) > 0 || waiting == nil || waiting.Reason != "FailedSocketHookOptOut" || !strings.Contains(waiting.Message, "no room") {
				t.Errorf("started %v, and waiting is %+v", r.starts, waiting)
			}
			r.hookFault = nil
		})
		time.Sleep(time.Minute)
		r.do(func() {
			if len(r.starts) != 1 || r.exempt != "/netns/"+r.sandboxes[0].Id {
				t.Errorf("started %v, and exempted %q", r.starts, r.exempt)
			}
		})
	})
}

func TestRunningPodOptsOutAgainAfterARestart(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		r.createWithSocketHook("false", false)
		r.stop()
		r.exempt, r.hookFault = "", errors.New("no room")
		r.start(true)
		time.Sleep(time.Minute)
		r.do(func() { r.hookFault = nil })
		time.Sleep(time.Minute)
		r.do(func() {
			if len(r.starts) != 1 || r.exempt != "/netns/"+r.sandboxes[0].Id {
				t.Errorf("started %v, and exempted %q", r.starts, r.exempt)
			}
		})
	})
}

func TestOtherPodsMakeNoCallForTheSocketHook(t *testing.T) {
	for value, hostNetwork := range map[string]bool{"": false, "true": false, "false": true} {
		simulate(t, 1, func(t *testing.T, r *rig) {
			r.createWithSocketHook(value, hostNetwork)
			r.do(func() {
				if len(r.starts) != 1 || r.exempt != "" || r.verboseCalls > 0 {
					t.Errorf("with %q: started %v, exempted %q, made %d verbose calls", value, r.starts, r.exempt, r.verboseCalls)
				}
			})
		})
	}
}
