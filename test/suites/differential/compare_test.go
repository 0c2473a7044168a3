package differential

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// sample is what side 1 or 2 might observe of the same pod.
func sample(side int) (observed, names) {
	text := func(format string) string { return strings.ReplaceAll(format, "#", fmt.Sprint(side)) }
	n := names{text("on-#"), text("node#"), text("172.30.0.1#"), text("10.244.#.0/24"), text("10.96.1.#")}
	sandbox := func() *rt.PodSandboxConfig {
		return &rt.PodSandboxConfig{
			Metadata:  &rt.PodSandboxMetadata{Name: "p", Namespace: n.namespace, Uid: text("uid-#")},
			DnsConfig: &rt.DNSConfig{Options: []string{"a", "b", "a"}[side-1 : side+1]},
		}
	}
	id := strings.Repeat(text("#"), 64)
	return observed{
		pod: &v1.Pod{ObjectMeta: metav1.ObjectMeta{UID: types.UID(text("uid-#"))}, Status: v1.PodStatus{
			Phase: v1.PodRunning, HostIP: n.nodeIP, PodIP: text("10.244.#.#"), StartTime: new(metav1.Unix(1.7e9+int64(side), 0)),
			ContainerStatuses: []v1.ContainerStatus{{
				Name: "c", ContainerID: "containerd://" + id, ImageID: "sha256:" + strings.Repeat("a", 64),
				State:                v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "CrashLoopBackOff", Message: text("words #")}},
				LastTerminationState: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{Message: "bye"}},
			}},
		}},
		events:    sets.New("Normal Started"),
		sandboxes: []*rt.RunPodSandboxRequest{{Config: sandbox()}},
		containers: []*rt.CreateContainerRequest{{PodSandboxId: id, SandboxConfig: sandbox(), Config: &rt.ContainerConfig{
			Metadata: &rt.ContainerMetadata{Name: "c"},
			Envs:     []*rt.KeyValue{{Key: "NODE", Value: []byte(n.node)}},
			Mounts:   []*rt.Mount{{ContainerPath: "/log", HostPath: text("/pods/uid-#/containers/c/#")}},
		}}},
	}, n
}

func TestOnlyRealDifferencesAreFound(t *testing.T) {
	status := func(o *observed) *v1.ContainerStatus { return &o.pod.Status.ContainerStatuses[0] }
	for want, change := range map[string]func(*observed){
		"":                       func(o *observed) { o.events.Insert("Warning SlowStep") },
		"events[Normal Started]": func(o *observed) { clear(o.events) },
		"events[Normal Pulled]":  func(o *observed) { o.events.Insert("Normal Pulled") },
		"status.podIP":           func(o *observed) { o.pod.Status.PodIP = o.pod.Status.HostIP },

		"status.containerStatuses[c].imageID":                      func(o *observed) { status(o).ImageID = "sha256:" + strings.Repeat("b", 64) },
		"status.containerStatuses[c].restartCount":                 func(o *observed) { status(o).RestartCount++ },
		"status.containerStatuses[c].state.waiting.message":        func(o *observed) { status(o).State.Waiting.Message = "" },
		"status.containerStatuses[c].lastState.terminated.message": func(o *observed) { status(o).LastTerminationState.Terminated.Message = "hi" },

		"sandbox[0].runtimeHandler":                func(o *observed) { o.sandboxes[0].RuntimeHandler = "other" },
		"create[c 0]":                              func(o *observed) { o.containers = nil },
		"create[c 0].env[NODE]":                    func(o *observed) { o.containers[0].Config.Envs = nil },
		"create[c 0].config.mounts[/log].readonly": func(o *observed) { o.containers[0].Config.Mounts[0].Readonly = true },
		"create[c 0].sandboxConfig.hostname":       func(o *observed) { o.containers[0].SandboxConfig.Hostname = "h" },
	} {
		stock, err := gather(sample(1))
		must(t, err)
		o, n := sample(2)
		change(&o)
		keelson, err := gather(o, n)
		must(t, err)
		left := slices.DeleteFunc(compare(stock, keelson), func(d difference) bool {
			_, found := excuse(d, stock, 37)
			return found
		})
		if want == "" && len(left) > 0 || want != "" && (len(left) != 1 || left[0].path != want) {
			t.Errorf("got %v, want a difference at %q alone", left, want)
		}
	}
}
