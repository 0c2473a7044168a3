package devices

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"keelson/agent/resources/topology"
	"keelson/internal/version"
)

func same[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("-want +got:\n%s", diff)
	}
}

func fails(t *testing.T, err error, refused bool, text string) {
	t.Helper()
	if _, is := errors.AsType[*topology.AdmissionError](err); err == nil || is != refused || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error that says %q (a refusal: %v)", err, text, refused)
	}
}

func TestEachDeviceGoesToOnePodAtATime(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a", "b", "c")
	first, second := n.admit("first", 2), n.admit("second", 2)
	same(t, n.run(first), "a,b")
	fails(t, n.assign(second), true, "requested number of devices unavailable for example.com/gpu. Requested: 2, Available: 1")
	first.Status.Phase = v1.PodSucceeded
	fails(t, n.assign(second), false, "waiting for the ending pod first")
	n.active = n.active[1:]
	fails(t, n.assign(second), false, "waiting for the ending pod first")
	n.Free(first.UID)
	same(t, n.run(second), "a,b")
}

func TestUnhealthyDevicesAreCountedButNotGivenOut(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a", "b").lists <- append(healthy("b"), &api.Device{ID: "a", Health: api.Unhealthy})
	eventually(t, "the fault to show", func() bool { return n.offers(gpu, 2, 1) })
	same(t, n.run(n.admit("pod", 1)), "b")
	same(t, len(n.Allocatable()), 1)
}

func TestInitContainersPassDevicesOnButSidecarsKeepThem(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a", "b", "c")
	pod := n.admit("pod", 2)
	pod.Spec.InitContainers = []v1.Container{container("init", 2), container("sidecar", 1), container("later", 1)}
	pod.Spec.InitContainers[1].RestartPolicy = new(v1.ContainerRestartPolicyAlways)
	must(t, n.assign(pod))
	same(t, []string{n.create(pod, "init"), n.create(pod, "sidecar"), n.create(pod, "later"), n.create(pod, "main")}, []string{"a,b", "a", "b", "b,c"})
}

func TestThePluginChoosesOnlyAmongFreeDevicesAndGetsEachPreStart(t *testing.T) {
	n := newNode(t).start()
	p := n.plug(&fakePlugin{prefer: []string{"unknown", "c", "c"}, preStart: make(chan []string, 2)}, gpu, "a", "b", "c")
	same(t, []string{n.run(n.admit("first", 1)), n.run(n.admit("second", 1))}, []string{"c", "a"})
	same(t, [][]string{<-p.preStart, <-p.preStart}, [][]string{{"c"}, {"a"}})
}

func TestAPluginsErrorRejectsThePod(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{allocate: func(context.Context) error { return errors.New("on fire") }}, gpu, "a")
	fails(t, n.assign(n.admit("pod", 1)), true, "on fire")
	same(t, len(n.Pods()), 0)
}

func TestAHungPluginHoldsUpOnlyItsOwnPods(t *testing.T) {
	n := newNode(t).start()
	asked, result := make(chan struct{}), make(chan error)
	hung := n.plug(&fakePlugin{allocate: func(ctx context.Context) error { close(asked); <-ctx.Done(); return ctx.Err() }}, gpu, "a")
	n.plug(&fakePlugin{}, "example.com/nic", "eth")
	stuck, other := n.admit("stuck", 1), n.admit("other", 1)
	limits := other.Spec.Containers[0].Resources.Limits
	limits["example.com/nic"] = limits[gpu]
	delete(limits, gpu)
	go func() { result <- n.assign(stuck) }()
	<-asked
	same(t, n.run(other), "eth")
	hung.server.Stop()
	fails(t, <-result, false, "did not answer Allocate")
}

func TestAResourceWithNoPluginIsLeftAlone(t *testing.T) {
	n := newNode(t).start()
	same(t, n.run(n.admit("pod", 1)), "")
}

func TestAContainerRestartsWhileItsPluginIsAway(t *testing.T) {
	n := newNode(t).start()
	p := n.plug(&fakePlugin{}, gpu, "a", "b")
	pod := n.admit("pod", 1)
	n.run(pod)
	p.server.Stop()
	eventually(t, "the plugin's end to show", func() bool { return n.offers(gpu, 2, 0) })
	same(t, n.create(pod, "main"), "a")
	fails(t, n.assign(n.admit("new", 1)), false, "waiting for the device plugin")
}

func TestTheEndOfAReplacedPluginChangesNothing(t *testing.T) {
	n := newNode(t).start()
	old := n.plug(&fakePlugin{}, gpu, "a")
	endpoint := n.resources[gpu].plugin.endpoint
	n.plug(&fakePlugin{}, gpu, "a", "b")
	old.server.Stop()
	n.Deregister(gpu, endpoint)
	same(t, n.run(n.admit("pod", 2)), "a,b")
}

func TestAfterARebootPodsWaitForALatePluginAndKeepTheirDevices(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{prefer: []string{"b"}}, gpu, "a", "b")
	pod := n.admit("pod", 1)
	n.run(pod)
	n.stop()
	stale, err := net.Listen("unix", filepath.Join(n.dir, "stale.sock"))
	must(t, err)
	defer func() { _ = stale.Close() }()

	n.start()
	fails(t, n.assign(pod), false, "waiting for the device plugin for example.com/gpu to register")
	reason, _ := n.PluginAbsent(pod)
	same(t, reason, "UnexpectedAdmissionError")
	created := make(chan error)
	go func() { created <- n.Apply(t.Context(), pod, &pod.Spec.Containers[0], &rt.ContainerConfig{}) }()
	p := n.plug(&fakePlugin{}, gpu, "a")
	reason, _ = n.PluginAbsent(pod)
	same(t, reason, "")
	p.lists <- append(healthy("a"), &api.Device{ID: "b", Health: api.Unhealthy})
	eventually(t, "the fault to show", func() bool { return n.offers(gpu, 2, 1) })
	fails(t, n.assign(pod), false, `["b"] of example.com/gpu to be healthy`)
	p.lists <- healthy("a", "b")
	must(t, <-created)
	same(t, n.run(pod), "b")
	eventually(t, "the pod to be told", func() bool { n.mu.Lock(); defer n.mu.Unlock(); return n.refreshed[pod.UID] })
	if _, err := os.Stat(stale.Addr().String()); err == nil {
		t.Error("the socket from before the start is still there, so its plugin would not register again")
	}
}

func TestAPodWhoseDeviceVanishedInARebootGetsASpareOne(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a", "b", "c")
	first, second, third := n.admit("first", 1), n.admit("second", 1), n.admit("third", 1)
	same(t, []string{n.run(first), n.run(second), n.run(third)}, []string{"a", "b", "c"})
	n.stop()
	n.start().plug(&fakePlugin{}, gpu, "c", "new")
	same(t, []string{n.run(first), n.run(third)}, []string{"new", "c"})
	fails(t, n.assign(second), false, `["b"] of example.com/gpu to be healthy`)
}

func TestANewPluginIsNotAskedForItsPredecessorsDevices(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "old")
	p, pod := n.plug(&fakePlugin{silent: true}, gpu, "new"), n.admit("pod", 1)
	fails(t, n.assign(pod), false, "waiting for the device plugin")
	p.lists <- healthy("new", "newer")
	eventually(t, "the new devices", func() bool { return n.offers(gpu, 2, 2) })
	same(t, n.run(pod), "new")
}

func TestEitherOfTwoInstancesOfAPluginMayGo(t *testing.T) {
	n := newNode(t).start()
	first, second := n.plug(&fakePlugin{}, gpu, "a"), n.plug(&fakePlugin{}, gpu, "a", "b")
	third := n.plug(&fakePlugin{}, gpu, "a", "b", "c")
	second.server.Stop()
	first.lists <- healthy("w", "x", "y", "z")
	same(t, n.run(n.admit("one", 3)), "a,b,c")
	third.server.Stop()
	eventually(t, "the first instance's devices", func() bool { return n.offers(gpu, 4, 4) })
	same(t, n.run(n.admit("two", 1)), "w")
	first.server.Stop()
	eventually(t, "no device to be allocatable", func() bool { return n.offers(gpu, 4, 0) })
}

func TestAResourceThatComesFromAClaimIsNotTakenFromThePlugin(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a")
	claimed := n.admit("claimed", 5)
	claimed.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{
		RequestMappings: []v1.ContainerExtendedResourceRequest{{ContainerName: "main", ResourceName: gpu}},
	}
	same(t, n.Needs(claimed), false)
	same(t, n.run(claimed), "")
	// It runs with no allocation, and must not be taken for a pod whose record was lost.
	claimed.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}}
	same(t, n.run(n.admit("plain", 1)), "a")
}

func TestAStatusFollowsTheHealthOfItsDevices(t *testing.T) {
	n := newNode(t)
	n.gates.Current = version.NewCurrent(version.Oldest)
	p, pod := n.start().plug(&fakePlugin{}, gpu, "a", "b", "c"), n.admit("pod", 3)
	n.run(pod)
	// publish does what the pod's worker does.
	publish := func() (text string) {
		pod.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", AllocatedResourcesStatus: n.Health(pod, &pod.Spec.Containers[0])}}
		for _, status := range pod.Status.ContainerStatuses[0].AllocatedResourcesStatus {
			for _, d := range status.Resources {
				text += string(d.ResourceID) + ":" + string(d.Health) + " "
			}
		}
		return text
	}
	await := func(want string) {
		t.Helper()
		eventually(t, want, func() bool { _, woken := n.woken.LoadAndDelete(pod.UID); return woken && publish() == want })
	}
	same(t, publish(), "")
	n.gates.Current.Set(version.Newest)
	await("a:Healthy b:Healthy c:Healthy ")
	p.lists <- append(healthy("a"), &api.Device{ID: "b", Health: api.Unhealthy})
	await("a:Healthy b:Unhealthy c:Unknown ")

	n.stop()
	synctest.Test(t, func(t *testing.T) {
		n.load()
		same(t, publish(), "a:Healthy b:Unhealthy c:Unknown ")
		time.Sleep(gracePeriod)
		same(t, publish(), "a:Unknown b:Unknown c:Unknown ")
	})
}

func TestHintsNameOnlyNodesThatHaveDevices(t *testing.T) {
	hints, _ := inventory{"a": {nodes: topology.MaskOf(40)}}.hints(^topology.Mask(0), 1, nil, []string{"a"})
	same(t, hints, []topology.Hint{{Nodes: topology.MaskOf(40), Preferred: true}})
}

func TestOnANewMachinePodsWaitForThePluginsOfTheOldOne(t *testing.T) {
	n := newNode(t)
	n.stored.Status.Capacity = container("", 4).Resources.Limits
	pod := n.admit("pod", 1)
	fails(t, n.start().assign(pod), false, "its capacity is 0")
	n.stop()
	n.load()
	n.PluginTimeout = time.Nanosecond
	fails(t, n.Ready(pod), true, "no healthy devices present")
	fails(t, n.start().assign(pod), false, "its capacity is 0")
	n.plug(&fakePlugin{}, gpu, "a")
	same(t, n.run(pod), "a")
}

func TestARestartKeepsTheResourcesThatAnOperatorPutOnTheNode(t *testing.T) {
	served, ran := newNode(t).start(), newNode(t)
	eventually(t, "the socket", func() bool { _, err := os.Stat(filepath.Join(served.dir, "kubelet.sock")); return err == nil })
	served.stop()
	ran.containers = []*rt.Container{{CreatedAt: 1}}
	for _, n := range []*node{served, ran} {
		n.stored.Status.Capacity = container("", 4).Resources.Limits
		same(t, n.start().run(n.admit("pod", 1)), "")
	}
}

func TestALostCheckpointIsRebuiltFromTheContainers(t *testing.T) {
	for name, damage := range map[string]func(string) string{
		"empty":   func(string) string { return "" },
		"cut":     func(text string) string { return text[:len(text)/2] },
		"altered": func(text string) string { return strings.Replace(text, `["a"]`, `["b"]`, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t).start()
			n.plug(&fakePlugin{}, gpu, "a", "b")
			first := n.admit("first", 1)
			n.run(first)
			n.stop()
			text, err := os.ReadFile(n.path())
			must(t, errors.Join(err, os.WriteFile(n.path(), []byte(damage(string(text))), 0o600)))
			n.start().plug(&fakePlugin{}, gpu, "a", "b")
			same(t, []string{n.run(n.admit("second", 1)), n.run(first)}, []string{"b", "a"})
		})
	}
}

func TestNothingIsGivenOutWhileAContainerRunsWithUnknownDevices(t *testing.T) {
	n := newNode(t)
	must(t, os.WriteFile(filepath.Join(n.dir, "kubelet_internal_checkpoint"), nil, 0o600))
	old, pod := n.admit("old", 1), n.admit("new", 1)
	old.Status.ContainerStatuses = []v1.ContainerStatus{{Name: "main", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}}
	fails(t, n.start().assign(pod), false, "whether a device plugin registers")
	n.plug(&fakePlugin{}, gpu, "a", "b")
	must(t, n.assign(old))
	fails(t, n.assign(pod), false, "pod /old to end")
	old.Status.ContainerStatuses = nil
	same(t, []string{n.create(old, "main"), n.run(pod)}, []string{"a", "b"})
}

// The file was written by the checkpoint package of Kubernetes 1.34.3.
func fromStock(t *testing.T) (*node, []byte) {
	n := newNode(t)
	text, err := os.ReadFile("testdata/kubelet_internal_checkpoint")
	must(t, errors.Join(err, os.WriteFile(filepath.Join(n.dir, "kubelet_internal_checkpoint"), text, 0o600)))
	n.load()
	return n, text
}

func TestStocksCheckpointIsReadAndWrittenByteForByte(t *testing.T) {
	n, text := fromStock(t)
	held := n.Held("one", new(container("main", 2)))
	if len(held) != 2 || held[1].DeviceIds[0] != "b" || held[1].Topology.Nodes[0].ID != 1 {
		t.Fatalf("pod one has %v, want a on node 0 and b on node 1", held)
	}
	must(t, errors.Join(os.Remove(n.path()), n.save()))
	written, err := os.ReadFile(n.path())
	must(t, err)
	same(t, string(written), string(text))
}

func TestAnAbsentPluginsDevicesLeaveTheCapacityAfterTheGracePeriod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := fromStock(t)
		go func() { _ = n.syncLoop(t.Context()) }()
		time.Sleep(registerPeriod - time.Second)
		same(t, n.offers(gpu, 3, 0), true)
		time.Sleep(gracePeriod - registerPeriod)
		same(t, n.offers(gpu, 0, 0), true)
		time.Sleep(time.Second)
		synctest.Wait()
		same(t, len(n.capacity), 0)
		fails(t, n.assign(n.admit("pod", 1)), false, "waiting for the device plugin")
	})
}

func TestPodsWaitForAnAbsentPluginOnlyUntilTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := fromStock(t)
		n.PluginTimeout = time.Minute
		pod := n.admit("pod", 1)
		time.Sleep(time.Minute - time.Second)
		fails(t, n.assign(pod), false, "waiting for the device plugin")
		before := time.Now()
		same(t, (<-n.publish()).Sub(before), time.Second)
		fails(t, n.assign(pod), true, "no healthy devices present")
	})
}

func TestPlacement(t *testing.T) {
	zero, one, both := topology.MaskOf(0), topology.MaskOf(1), topology.MaskOf(0, 1)
	all := inventory{"a0": {nodes: zero}, "b0": {nodes: zero}, "c1": {nodes: one}, "d1": {nodes: one}, "any": {}}
	for name, c := range map[string]struct {
		count          int
		reusable, free string
		affinity       topology.Mask
		hints          []topology.Hint
		chosen         string
	}{
		"either node will do": {2, "", "a0 b0 c1 d1", one, []topology.Hint{{Nodes: zero, Preferred: true}, {Nodes: one, Preferred: true}, {Nodes: both}}, "c1 d1"},
		"what is left spans":  {2, "", "any b0 d1", one, []topology.Hint{{Nodes: both}}, "d1 b0"},
		"no node has enough":  {3, "", "a0 b0 c1 d1", both, []topology.Hint{{Nodes: both, Preferred: true}}, "a0 b0 c1"},
		"reuse pins the node": {1, "c1", "a0 d1", one, []topology.Hint{{Nodes: one, Preferred: true}, {Nodes: both}}, "c1"},
		"too few are placed":  {2, "", "a0 any", 0, []topology.Hint{}, "a0 any"},
	} {
		t.Run(name, func(t *testing.T) {
			reusable, free := strings.Fields(c.reusable), strings.Fields(c.free)
			hints, _ := all.hints(both, c.count, reusable, free)
			same(t, hints, c.hints)
			certain, open := all.candidates(c.count, reusable, free, c.affinity)
			same(t, choose(c.count, certain, open, nil), strings.Fields(c.chosen))
		})
	}
	if _, placed := (inventory{"any": {}}).hints(both, 1, nil, []string{"any"}); placed {
		t.Error("devices with no topology gave hints")
	}
}

func TestWhatThePodSetsWinsOverThePlugin(t *testing.T) {
	config := &rt.ContainerConfig{
		Envs: []*rt.KeyValue{{Key: "A", Value: []byte("pod")}}, Mounts: []*rt.Mount{{ContainerPath: "/a", HostPath: "/pod"}},
		Annotations: map[string]string{"a": "pod"},
	}
	given := &api.ContainerAllocateResponse{
		Envs: map[string]string{"A": "plugin", "B": "plugin"}, Annotations: map[string]string{"a": "plugin", "b": "plugin"},
		Mounts:     []*api.Mount{{ContainerPath: "/a", HostPath: "/plugin"}, {ContainerPath: "/b", HostPath: "/plugin", ReadOnly: true}},
		Devices:    []*api.DeviceSpec{{ContainerPath: "/dev/x", HostPath: "/dev/y", Permissions: "rw"}},
		CdiDevices: []*api.CDIDevice{{Name: "example.com/gpu=a"}},
	}
	applyResponse(config, given)
	applyResponse(config, given)
	want := &rt.ContainerConfig{
		Envs:        []*rt.KeyValue{{Key: "A", Value: []byte("pod")}, {Key: "B", Value: []byte("plugin")}},
		Mounts:      []*rt.Mount{{ContainerPath: "/b", HostPath: "/plugin", Readonly: true}, {ContainerPath: "/a", HostPath: "/pod"}},
		Devices:     []*rt.Device{{ContainerPath: "/dev/x", HostPath: "/dev/y", Permissions: "rw"}},
		CDIDevices:  []*rt.CDIDevice{{Name: "example.com/gpu=a"}},
		Annotations: map[string]string{"a": "pod", "b": "plugin"},
	}
	if !proto.Equal(config, want) {
		t.Errorf("got %v\nwant %v", config, want)
	}
}

func TestACommandMayUseThePluginsVariables(t *testing.T) {
	n := newNode(t).start()
	n.plug(&fakePlugin{}, gpu, "a")
	pod, config := n.admit("pod", 1), &rt.ContainerConfig{}
	c := &pod.Spec.Containers[0]
	c.Command, c.Args = []string{"train"}, []string{"--on=$(GPUS)", "$$(GPUS)"}
	must(t, errors.Join(n.assign(pod), n.Apply(t.Context(), pod, c, config)))
	same(t, slices.Concat(config.Command, config.Args), []string{"train", "--on=a", "$(GPUS)"})
}
