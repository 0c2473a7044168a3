package cluster

import (
	"encoding/json"
	"os"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// unsaveStart leaves containerd's record of a container as it is if containerd dies between starting the process and saving that.
func (f *fixture) unsaveStart(node *lab.Node, id string) {
	f.Helper()
	path := node.Path("/var/lib/containerd/io.containerd.grpc.v1.cri/containers/" + id + "/status")
	text, err := os.ReadFile(path)
	f.Must(err)
	var saved map[string]json.RawMessage
	f.Must(json.Unmarshal(text, &saved))
	for _, field := range []string{"Pid", "StartedAt", "FinishedAt", "ExitCode", "Reason"} {
		delete(saved, field)
	}
	text, err = json.Marshal(saved)
	f.Must(err)
	f.Must(os.WriteFile(path, text, 0o600))
}

func TestContainerThatNeverRestartsRunsAtMostOnce(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	proxy := f.ProxyRuntime(node2)
	create := func(name string, init bool) *v1.Pod {
		pod := b.pod(name, labtest.Shell("app", note(name)))
		if pod.Spec.RestartPolicy = v1.RestartPolicyNever; init {
			pod.Spec.InitContainers = withSharedDir(labtest.Shell("init", note(name)))
		}
		return f.Create(pod)
	}
	held := criproxy.Hold(proxy, criproxy.First[*rt.StartContainerRequest](nil))
	unstarted := create("unstarted", false)
	f.awaitClosed("the call to start", held.Reached())
	criproxy.DelayReply[*rt.StartContainerRequest](proxy, nil)
	lost := []*v1.Pod{create("app", false), create("init", true)}
	var ids []string
	for _, pod := range lost {
		f.Eventually("the process to have run", func() error {
			_, runs := f.InRuntime(node2, pod)
			if len(runs) != 1 || runs[0].GetState() != rt.ContainerState_CONTAINER_EXITED {
				return labtest.Want(false, "the runtime has %v", runs)
			}
			ids = append(ids, runs[0].GetId())
			return nil
		})
	}

	f.StopAgent(node2, syscall.SIGKILL)
	f.Must(node2.StopRuntime(f.Ctx))
	f.Cleanup(func() {
		if _, running := node2.PID(cluster.Runtime.Daemon()); !running {
			f.Must(node2.StartRuntime(f.Ctx))
		}
	})
	for _, id := range ids {
		f.unsaveStart(node2, id)
	}
	f.Must(node2.StartRuntime(f.Ctx))
	// What a container was created with can be gone by the time of its start.
	f.On(node2, "cd /var/lib/kubelet/pods/"+string(unstarted.UID)+" && rm -r etc-hosts containers")
	f.StartAgent(node2)

	for _, pod := range lost {
		f.AwaitEnd(pod.Name, v1.PodFailed)
	}
	f.AwaitEnd(unstarted.Name, v1.PodSucceeded)
	b.awaitNotes("app", "init", "unstarted")
	if journal := b.read("journal"); len(journal) != 3 {
		t.Errorf("the processes that ran are %q, want each once", journal)
	}
}
