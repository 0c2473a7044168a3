package node

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/tools/record"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/config"
	"keelson/internal/gates"
)

func TestMain(m *testing.M) {
	// One of these sleeps until a time on the real clock, which is decades away in synctest.
	utilruntime.ErrorHandlers = nil
	m.Run()
}

type fixture struct {
	fakeEnv
	t      *testing.T
	cfg    *config.Config
	proxy  chan struct{}
	events *record.FakeRecorder
	agent  *Node
}

func scenario(t *testing.T, run func(t *testing.T, f *fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t, cfg: config.Default(), events: record.NewFakeRecorder(100)}
		f.cfg.NodeName, f.cfg.Hostname = "n1", "n1"
		run(t, f)
	})
}

func noCauses(context.Context, string) []string { return nil }

func (f *fixture) start() {
	server := &api{shared: fakeNodes{&f.fakeEnv}, nodes: fakeNodes{&f.fakeEnv}, leases: fakeLeases{&f.fakeEnv}}
	var err error
	if f.agent, err = newWithHost(Options{Config: f.cfg, Runtime: &f.fakeEnv, Events: f.events, ProxySynced: f.proxy, OnChange: func() {}, ExplainNetwork: noCauses}, f.host(), server); err != nil {
		f.t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- f.agent.Run(ctx) }()
	f.t.Cleanup(func() {
		cancel()
		equal(f.t, "Run's error", <-done, nil)
	})
	synctest.Wait()
}

// after changes the environment, lets time pass, and returns the stored Node.
func (f *fixture) after(d time.Duration, changes ...func()) (node *v1.Node) {
	for _, change := range changes {
		f.do(change)
	}
	time.Sleep(d)
	synctest.Wait()
	f.do(func() { node = f.node.DeepCopy() })
	return node
}

func (f *fixture) edit(change func(*v1.Node)) *v1.Node {
	return f.after(0, func() {
		change(f.node)
		f.store(f.node)
	})
}

func (f *fixture) wantReady(node *v1.Node, status v1.ConditionStatus, says string) {
	f.t.Helper()
	if got := Condition(node, v1.NodeReady); got.Status != status || !strings.Contains(got.Message, says) {
		f.t.Errorf("Ready is %s (%s), want %s (%s)", got.Status, got.Message, status, says)
	}
}

func (f *fixture) eventCount(reason string) (n int) {
	for len(f.events.Events) > 0 {
		if strings.Fields(<-f.events.Events)[1] == reason {
			n++
		}
	}
	return n
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func amounts(list v1.ResourceList) map[v1.ResourceName]string {
	texts := map[v1.ResourceName]string{}
	for name, amount := range list {
		texts[name] = amount.String()
	}
	return texts
}

func readyNode(bootID string) *v1.Node {
	return &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: "n1", Labels: map[string]string{"team": "theirs"}},
		Status: v1.NodeStatus{
			NodeInfo:   v1.NodeSystemInfo{BootID: bootID},
			Conditions: []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionTrue, LastTransitionTime: metav1.Unix(5, 0)}},
		},
	}
}

func TestANewNodeRegistersWithItsSettingsAndResources(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.cfg.NodeLabels, f.cfg.ProviderID = map[string]string{"team": "ours"}, "kind://n1"
		f.cfg.KubeReserved = map[string]string{"cpu": "500m", "memory": "924Mi", "pid": "768"}
		f.cfg.EvictionHard[config.NodeFSAvailable] = "25%"
		f.start()
		node := f.after(0)
		f.wantReady(node, v1.ConditionTrue, "")
		equal(t, "identity",
			[]string{node.Labels["team"], node.Spec.ProviderID, node.Annotations[attachDetachAnnotation], node.Status.NodeInfo.OSImage, node.Status.NodeInfo.ContainerRuntimeVersion},
			[]string{"ours", "kind://n1", "true", "Some Linux 1", "containerd://2.1.0"})
		equal(t, "allocatable", amounts(node.Status.Allocatable),
			map[v1.ResourceName]string{"cpu": "3500m", "memory": "6Gi", "hugepages-2Mi": "1Gi", "ephemeral-storage": "75Gi", "pods": "110"})
		limit := amounts(f.agent.CgroupLimit())
		equal(t, "cgroup limit", []string{limit["memory"], limit["pid"]}, []string{"7268Mi", "32k"})
		equal(t, "the lease's owner", f.lease.OwnerReferences[0].UID, node.UID)
	})
}

func TestAnIdleNodeWritesOnlyItsLeaseAndPeriodicReport(t *testing.T) {
	for _, drops := range []bool{false, true} {
		scenario(t, func(t *testing.T, f *fixture) {
			f.dropsFeatures = drops
			f.start()
			f.after(4*time.Minute, func() { f.patches = 0 })
			f.do(func() { equal(t, "patches", f.patches, 0) })
			f.after(time.Minute)
			f.do(func() {
				equal(t, "patches", f.patches, 1)
				equal(t, "a fresh lease", time.Since(f.lease.Spec.RenewTime.Time) < 11*time.Second, true)
			})
		})
	}
}

func TestAChangeToTheNodeIsAnsweredAtOnce(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		const dongle = "example.com/dongle"
		node := f.edit(func(node *v1.Node) {
			node.Spec.PodCIDRs = []string{"10.244.1.0/24", "fd01::/64"}
			node.Status.Capacity[dongle] = count(3)
			node.Status.Conditions = []v1.NodeCondition{{Type: v1.NodeReady, Status: v1.ConditionUnknown}, {Type: "KernelDeadlock", Status: v1.ConditionFalse}}
		})
		f.wantReady(node, v1.ConditionTrue, "")
		equal(t, "another's condition", Condition(node, "KernelDeadlock").Status, v1.ConditionFalse)
		equal(t, "dongles", amounts(node.Status.Allocatable)[dongle], "3")
		equal(t, "the runtime's CIDR", f.podCIDR, "10.244.1.0/24,fd01::/64")

		node = f.edit(func(node *v1.Node) { delete(node.Status.Capacity, dongle) })
		equal(t, "dongles", amounts(node.Status.Allocatable)[dongle], "")
	})
}

func TestAStaleWatchDoesNotUndoAnothersWrite(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		f.do(func() { f.watcher, f.noNetwork = nil, true })
		f.edit(func(node *v1.Node) {
			node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{Type: "KernelDeadlock", Status: v1.ConditionTrue})
		})
		node := f.after(readyPollInterval)
		f.wantReady(node, v1.ConditionFalse, "cni plugin not initialized")
		equal(t, "another's condition", Condition(node, "KernelDeadlock").Status, v1.ConditionTrue)
	})
}

func TestABusyWriterDoesNotStarveTheStatus(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.cfg.NodeIPs = parseIPs("10.0.0.5", "fd00::5")
		f.start()
		addresses, edits := f.after(0).Status.Addresses, 0
		f.do(func() {
			f.noNetwork = true
			f.interfere = func(node *v1.Node) {
				edits++
				node.Status.Conditions = append(node.Status.Conditions, v1.NodeCondition{Type: v1.NodeConditionType(fmt.Sprint("Theirs", edits))})
			}
		})
		f.edit(func(node *v1.Node) {
			node.Status.Addresses = []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: "192.0.2.9"}}
		})
		node := f.after(readyPollInterval)
		f.wantReady(node, v1.ConditionFalse, "cni plugin not initialized")
		equal(t, "addresses", node.Status.Addresses, addresses)
		f.do(func() { equal(t, "conditions", len(node.Status.Conditions), len(ownConditions())+edits) })
	})
}

func TestTheFirstReadyOfABootWaitsForTheNetworkAndTheProxy(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.proxy, f.noNetwork = make(chan struct{}), true
		f.store(readyNode("last-boot"))
		f.start()
		f.wantReady(f.after(time.Minute), v1.ConditionFalse, "NetworkReady=false")
		f.wantReady(f.after(maxUnreadyPollInterval, func() { f.noNetwork = false }), v1.ConditionFalse, "Service rules")
		equal(t, "NetworkError", f.agent.NetworkError(), nil)
		close(f.proxy)
		f.wantReady(f.after(0), v1.ConditionTrue, "")
		equal(t, "Rebooted events", f.eventCount("Rebooted"), 1)
	})
}

func TestARestartKeepsAReadyNodeReadyAndItsLabels(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.proxy, f.runtimeDown = make(chan struct{}), true
		f.cfg.NodeLabels = map[string]string{"team": "ours", v1.LabelTopologyZone: "a"}
		f.store(readyNode("this-boot"))
		f.start()
		f.after(runtimeGrace / 2)
		node := f.after(time.Minute, func() { f.runtimeDown = false })
		f.wantReady(node, v1.ConditionTrue, "")
		equal(t, "last transition", Condition(node, v1.NodeReady).LastTransitionTime.Unix(), 5)
		equal(t, "metadata", []string{node.Labels["team"], node.Labels[v1.LabelTopologyZone], node.Annotations[attachDetachAnnotation]}, []string{"theirs", "a", "true"})
	})
}

func TestFeaturesThatOnlyTheKubeletHadAreWithdrawn(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		taken := readyNode("this-boot")
		taken.Status.DeclaredFeatures = []string{"VolumeBindMountOptions"}
		f.store(taken)
		f.start()
		equal(t, "declared features", f.after(time.Second).Status.DeclaredFeatures, declaredFeatures(gates.Set{}))
	})
}

func TestAnUnreachableRuntimeMakesTheNodeUnreadyAfterAGracePeriod(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		f.wantReady(f.after(runtimeGrace-time.Second, func() { f.runtimeDown = true }), v1.ConditionTrue, "")
		f.wantReady(f.after(2*time.Second), v1.ConditionFalse, "container runtime is down: connection refused")
		f.wantReady(f.after(maxUnreadyPollInterval, func() { f.runtimeDown = false }), v1.ConditionTrue, "")
		equal(t, "NodeNotReady events", f.eventCount("NodeNotReady"), 1)
	})
}

func TestAnAbsentAPIServerIsWaitedFor(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.apiDown = true
		f.start()
		equal(t, "IPs without the API", f.agent.IPs(), []string{"10.0.0.5"})
		f.after(10 * time.Minute)
		f.wantReady(f.after(maxRetryDelay, func() { f.apiDown = false }), v1.ConditionTrue, "")
		<-f.agent.Synced()

		f.after(10*time.Minute, func() { f.apiDown, f.noNetwork = true, true })
		f.wantReady(f.after(maxRetryDelay, func() { f.apiDown = false }), v1.ConditionFalse, "NetworkReady=false")
		f.do(func() { equal(t, "a fresh lease", time.Since(f.lease.Spec.RenewTime.Time) <= maxRetryDelay, true) })
	})
}

func TestADeletedNodeStaysDeleted(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		node := f.after(time.Hour, func() {
			f.watcher.Delete(f.node)
			f.node, f.lease = nil, nil
		})
		f.do(func() { equal(t, "Node and lease are absent", node == nil && f.lease == nil, true) })
	})
}

func TestWhatOthersReportIsKeptUntilTheyFirstSetIt(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		node := f.edit(func(node *v1.Node) {
			node.Status.VolumesInUse = []v1.UniqueVolumeName{"disk"}
			node.Status.Conditions[1].Status = v1.ConditionTrue
		})
		equal(t, "pressure from an earlier run", Condition(node, v1.NodeDiskPressure).Status, v1.ConditionTrue)
		equal(t, "volumes from an earlier run", len(node.Status.VolumesInUse), 1)

		f.agent.SetPressure(map[v1.NodeConditionType]bool{v1.NodeMemoryPressure: false})
		equal(t, "pressure that is not measured yet", Condition(f.after(0), v1.NodeDiskPressure).Status, v1.ConditionTrue)

		f.agent.SetPressure(map[v1.NodeConditionType]bool{v1.NodeDiskPressure: false})
		f.agent.SetVolumesInUse(nil)
		node = f.after(0)
		equal(t, "pressure", Condition(node, v1.NodeDiskPressure).Status, v1.ConditionFalse)
		equal(t, "volumes", len(node.Status.VolumesInUse), 0)
	})
}

func TestADeviceThatIsWithdrawnStaysAsZero(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		const gpu = "example.com/gpu"
		amounts := func() string {
			status := f.after(0).Status
			capacity, allocatable := status.Capacity[gpu], status.Allocatable[gpu]
			return allocatable.String() + " of " + capacity.String()
		}
		f.start()
		f.agent.SetDevices(v1.ResourceList{gpu: count(4)}, v1.ResourceList{gpu: count(3)})
		equal(t, "with one unhealthy", amounts(), "3 of 4")
		f.agent.SetDevices(nil, nil)
		equal(t, "with no plugin", amounts(), "0 of 0")
	})
}

func TestAwaitReturnsOnlyOnceTheAPIHasTheVolume(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.start()
		time.AfterFunc(time.Minute, func() { f.agent.SetVolumesInUse([]v1.UniqueVolumeName{"disk"}) })
		equal(t, "error", f.agent.Await(t.Context(), func(stored *v1.Node) bool { return len(stored.Status.VolumesInUse) > 0 }), nil)
		f.do(func() { equal(t, "volumes in the API", len(f.node.Status.VolumesInUse), 1) })
	})
}

func TestTheLargestImagesAreReportedAfterAPull(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		*f.cfg.NodeStatusMaxImages = 1
		f.start()
		node := f.after(minImageListInterval, func() {
			f.images = []*rt.Image{{Size: 1, RepoTags: []string{"small"}}, {Size: 2, RepoTags: []string{"b:1"}, RepoDigests: []string{"b@sha256:0"}}}
		}, f.agent.ImagesChanged)
		equal(t, "images", node.Status.Images, []v1.ContainerImage{{Names: []string{"b@sha256:0", "b:1"}, SizeBytes: 2}})
	})
}

func TestAnExternalCloudProviderOwnsTheAddresses(t *testing.T) {
	scenario(t, func(t *testing.T, f *fixture) {
		f.cfg.ExternalCloudProvider, f.cfg.NodeIPs = true, parseIPs("10.0.0.6")
		f.start()
		node := f.edit(func(node *v1.Node) {
			node.Status.Addresses = []v1.NodeAddress{{Type: v1.NodeExternalIP, Address: "192.0.2.1"}, {Type: v1.NodeInternalIP, Address: "10.9.9.9"}}
		})
		equal(t, "taint and hint", []string{node.Spec.Taints[0].Key, node.Annotations[providedIPAnnotation]}, []string{uninitializedTaint, "10.0.0.6"})
		equal(t, "IPs", f.agent.IPs(), []string{"10.9.9.9"})
	})
}

func TestAddressesComeFromTheFlagTheNameOrTheRoute(t *testing.T) {
	for _, test := range []struct{ name, flag, want string }{
		{"n1", "fd00::5 10.0.0.6", "fd00::5 10.0.0.6"},
		{"n1", "192.0.2.1", ""},
		{"n1", "", "10.0.0.5"},
		{"10.0.0.6", "", "10.0.0.6"},
		{"in-dns", "", "10.0.0.6"},
		{"in-dns", "::", "fd00::5"},
	} {
		cfg := &config.Config{NodeName: test.name, Hostname: test.name, NodeIPs: parseIPs(strings.Fields(test.flag)...)}
		ips, err := new(fakeEnv).host().findIPs(t.Context(), cfg, nil)
		if got := strings.Join(ips, " "); got != test.want || (err != nil) != (test.want == "") {
			t.Errorf("%+v: got %q, %v", test, got, err)
		}
	}
}

func TestReservingMoreThanTheMachineHasIsRefused(t *testing.T) {
	cfg, w := config.Default(), &fakeEnv{}
	cfg.SystemReserved, cfg.ReservedSystemCPUs = map[string]string{"memory": "8Gi"}, "3-4"
	_, err := newWithHost(Options{Config: cfg, Runtime: w}, w.host(), nil)
	for _, want := range []string{"8292Mi of memory", "reservedSystemCPUs"} {
		if !strings.Contains(errorText(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
