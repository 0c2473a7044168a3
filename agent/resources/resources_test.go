package resources

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/resources/cpus"
	"keelson/agent/resources/topology"
)

func read(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(text)
}

func TestOthersLeaveAnExclusiveCPUBeforeItsContainerIsMade(t *testing.T) {
	for strict, pools := range map[bool][2]string{false: {"0,2", "0-3"}, true: {"2", "1-3"}} {
		synctest.Test(t, func(t *testing.T) {
			n := newNode(t, regular(1, 1, 1, 2), with(cpus.Options{StrictReservation: strict}, ""))
			defer n.run()()
			shared, own := n.start(podOf("shared", "app 100m")), n.start(podOf("own", "app 2"))
			same(t, "shared CPUs", n.cpusOf(shared), pools[0])
			same(t, "own CPUs", n.cpusOf(own), "1,3")
			same(t, "quota", own.GetResources().GetLinux().GetCpuQuota(), -1)
			n.add(own, rt.ContainerState_CONTAINER_EXITED)
			n.Free("own")
			synctest.Wait()
			same(t, "shared CPUs afterwards", n.cpusOf(shared), pools[1])
		})
	}
}

func TestAContainerThatIsStartingMissesNoCPUSetUpdate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newNode(t, regular(1, 1, 1, 2), setup{})
		defer n.run()()
		pod := podOf("shared", "app 100m")
		c := n.create(pod)
		n.start(podOf("own", "app 2"))
		n.add(c, rt.ContainerState_CONTAINER_CREATED)
		n.Started(t.Context(), pod, &pod.Spec.Containers[0], c.GetId())
		same(t, "CPUs before the start", n.cpusOf(c), "0,2")

		synctest.Wait()
		c.Resources.Linux.CpusetCpus = "0-3" // the start had already read the old settings
		n.add(c, rt.ContainerState_CONTAINER_RUNNING)
		time.Sleep(time.Second)
		same(t, "CPUs after the start", n.cpusOf(c), "0,2")
	})
}

func TestAPodWaitsForATerminatingOne(t *testing.T) {
	n := newNode(t, regular(1, 1, 1, 2), setup{})
	first := podOf("first", "app 3")
	same(t, "first", n.admit(first), "")
	same(t, "while it stays", n.admit(podOf("early", "app 1")), topology.ReasonUnexpected)
	first.DeletionTimestamp = &metav1.Time{}
	if got := n.admit(podOf("next", "app 1")); !strings.HasPrefix(got, "waiting for a pod that is stopping") {
		t.Fatalf("got %q", got)
	}
	n.Free("first")
	same(t, "pods woken", len(n.refreshed), 1)
	same(t, "afterwards", n.admit(podOf("next", "app 1")), "")
}

func TestARefusedPodKeepsNothingAndOneThatHasRunIsNotRefused(t *testing.T) {
	n := newNode(t, regular(1, 1, 1, 2), setup{policy: topology.Restricted, memory: true})
	pod := podOf("a", "x 2", "y 2")
	same(t, "new", n.admit(pod), topology.ReasonAffinity)
	same(t, "holders", len(n.Pods()), 0)
	pod.Status.ContainerStatuses = []v1.ContainerStatus{{ContainerID: "containerd://x"}}
	same(t, "after a run", n.admit(pod)+n.held("a", "x")+"/"+n.held("a", "y"), "1,3/")
}

func TestCPUsFollowADeviceWhoseHungPluginHoldsUpNoOtherPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plugin := fakeDevice{answer: make(chan struct{})}
		n := newNode(t, regular(2, 2, 2, 8), setup{policy: topology.SingleNUMANode, memory: true, devices: plugin})
		result := make(chan string)
		go func() { result <- n.admit(podOf("gpu", "app 2")) }()
		synctest.Wait()
		same(t, "the other pod", n.admit(podOf("other", "app 2"))+n.held("other", "app"), "1,9")
		close(plugin.answer)
		same(t, "the device's pod", <-result+n.held("gpu", "app"), "4,12")
		same(t, "its memory's node", n.memory("gpu", "app")[0].GetTopology().GetNodes()[0].GetID(), 1)
	})
}

func TestOnlyALastingLackOfAlignedDevicesRefusesAPod(t *testing.T) {
	m, holder := regular(2, 2, 2, 8), podOf("holder", "app 100m")
	n := newNode(t, m, setup{policy: topology.SingleNUMANode, devices: &unavailableDevice{leaves: true}})
	same(t, "as the plugin goes", n.admit(podOf("gpu", "app 2")), "waiting for the plugin")

	n = newNode(t, m, setup{policy: topology.SingleNUMANode, devices: &unavailableDevice{holders: []types.UID{holder.UID}}})
	same(t, "while the holder stays", n.admit(holder)+n.admit(podOf("gpu-early", "app 100m")), topology.ReasonAffinity)
	holder.DeletionTimestamp = &metav1.Time{}
	if got := n.admit(podOf("gpu-next", "app 100m")); !strings.HasPrefix(got, "waiting for a pod that is stopping") {
		t.Fatalf("got %q", got)
	}
	n.Free(holder.UID)
	same(t, "pods woken", len(n.refreshed), 1)
}

func TestStocksCheckpointsAreReadAndWrittenAlike(t *testing.T) {
	m, s := regular(2, 2, 2, 4), setup{memory: true}
	for _, state := range []string{"idle", "busy", "busy-1.36", "busy-1.37"} {
		n := &node{t: t, dir: t.TempDir()}
		files := map[string]string{cpuFile: "testdata/cpu-", memoryFile: "testdata/memory-"}
		for file, source := range files {
			must(t, os.WriteFile(filepath.Join(n.dir, file), []byte(read(t, source+state+".json")), 0o600))
		}
		n.boot(m, s)
		for file := range files {
			must(t, os.Remove(filepath.Join(n.dir, file))) // it is gone if it was set aside
		}
		must(t, n.save(t.Context()))
		oldest, _, _ := strings.Cut(state, "-")
		for file, source := range files {
			same(t, state+" "+file, read(t, n.dir, file), read(t, source+oldest+".json"))
		}
	}
}

func TestWithoutThePoliciesOnlyTheirCheckpointsAreSetAside(t *testing.T) {
	for state, kept := range map[string]bool{"none": true, "none-1.37": true, "busy": false} {
		dir := t.TempDir()
		for file, source := range map[string]string{cpuFile: "cpu-", memoryFile: "memory-"} {
			must(t, os.WriteFile(filepath.Join(dir, file), []byte(read(t, "testdata", source+state+".json")), 0o600))
			must(t, New(Options{RootDir: dir}).Restore(t.Context()))
			_, err := os.Stat(filepath.Join(dir, file))
			same(t, state+" "+file+" kept", err == nil, kept)
		}
	}
}

func TestAssignmentsOutliveTheAgentAndItsCheckpoints(t *testing.T) {
	for name, damage := range map[string]func(string) string{
		"intact":       func(text string) string { return text },
		"empty":        func(string) string { return "" },
		"cut short":    func(text string) string { return text[:len(text)/2] },
		"edited":       func(text string) string { return strings.Replace(text, "app", "ppa", 1) },
		"other policy": func(string) string { return read(t, "testdata/cpu-none.json") },
	} {
		t.Run(name, func(t *testing.T) {
			m, s := regular(2, 2, 2, 8), setup{memory: true}
			n := newNode(t, m, s)
			stop := n.run()
			same(t, "filler", n.admit(podOf("filler", "app 6 7Gi")), "")
			pod := podOf("own", "init 2 1Gi", "app 2 1Gi")
			n.start(pod)
			n.start(podOf("shared", "app 100m"))
			stop()
			n.Free("filler")
			must(t, n.save(t.Context()))
			for _, file := range []string{cpuFile, memoryFile} {
				must(t, os.WriteFile(filepath.Join(n.dir, file), []byte(damage(read(t, n.dir, file))), 0o600))
			}
			n.boot(m, s)
			same(t, "adoption", n.admit(pod), "")
			same(t, "own CPUs", n.held("own", "app"), "4,12")
			same(t, "shared CPUs", n.options.CPUs.Shared().String(), "0-3,5-11,13-15")
			same(t, "memory's node", n.memory("own", "app")[0].GetTopology().GetNodes()[0].GetID(), 1)
			_, err := os.Stat(filepath.Join(n.dir, cpuFile+".rejected"))
			same(t, "set aside", err == nil, name != "intact")
		})
	}
}
