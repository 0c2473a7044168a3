package dra

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	api "k8s.io/kubelet/pkg/apis/dra/v1"
	beta "k8s.io/kubelet/pkg/apis/dra/v1beta1"
)

func TestASharedClaimIsPreparedOnceAndUnpreparedAfterItsLastPod(t *testing.T) {
	for _, service := range []string{api.DRAPluginService, beta.DRAPluginService} {
		t.Run(service, func(t *testing.T) {
			n := newNode(t)
			driver, one, two := n.plug(service), n.pod("one"), n.pod("two")
			other := make(chan error)
			go func() { other <- n.Prepare(t.Context(), two, false) }()
			must(t, errors.Join(n.Prepare(t.Context(), one, false), <-other))
			same(t, n.create(two, v1.ResourceClaim{Name: "entry"}), []string{"a", "b", "common"})
			same(t, claimsInUse(t, n.registry), map[string]float64{"<any>": 1, driverName: 1})
			must(t, n.Unprepare(t.Context(), one.UID))
			same(t, driver.state(), [2]int{1, 1})
			must(t, n.Unprepare(t.Context(), two.UID))
			same(t, driver.state(), [2]int{0, 2})
			same(t, len(n.start().Pods()), 0)
		})
	}
}

func claimsInUse(t *testing.T, registry *prometheus.Registry) map[string]float64 {
	families, err := registry.Gather()
	must(t, err)
	counts := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.Metric {
			if family.GetName() == "dra_resource_claims_in_use" {
				counts[metric.Label[0].GetValue()] = metric.Gauge.GetValue()
			}
		}
	}
	return counts
}

func TestAContainerGetsOnlyTheRequestsThatItNames(t *testing.T) {
	n := newNode(t)
	n.plug(api.DRAPluginService)
	pod := n.pod("pod")
	must(t, n.Prepare(t.Context(), pod, false))
	first, second := v1.ResourceClaim{Name: "entry", Request: "first"}, v1.ResourceClaim{Name: "entry", Request: "second"}
	same(t, [][]string{n.create(pod), n.create(pod, first), n.create(pod, second), n.create(pod, first, second)},
		[][]string{nil, {"a", "common"}, {"b", "common"}, {"a", "b", "common"}})
	held := n.Held(pod, &v1.Container{Resources: v1.ResourceRequirements{Claims: []v1.ResourceClaim{second}}})
	same(t, []string{held[0].ClaimName, held[0].ClaimResources[0].DeviceName}, []string{"gpu", "b"})
}

func TestExtendedResourcesGoToTheContainersThatTheSchedulerMapped(t *testing.T) {
	n := newNode(t)
	driver, pod := n.plug(api.DRAPluginService), n.pod("pod")
	pod.Spec.ResourceClaims = nil
	pod.Status.ExtendedResourceClaimStatus = &v1.PodExtendedResourceClaimStatus{ResourceClaimName: "gpu", RequestMappings: []v1.ContainerExtendedResourceRequest{
		{ContainerName: "one", ResourceName: "example.com/gpu", RequestName: "first"},
		{ContainerName: "two", ResourceName: "example.com/gpu", RequestName: "second"},
	}}
	must(t, n.Prepare(t.Context(), pod, false))
	for name, want := range map[string][]string{"one": {"a", "common"}, "two": {"b share", "common"}, "three": nil} {
		c := &v1.Container{Name: name, Resources: v1.ResourceRequirements{Requests: v1.ResourceList{"example.com/gpu": resource.MustParse("1")}}}
		config := &rt.ContainerConfig{Annotations: map[string]string{}}
		// The restart shows that the checkpoint has the share IDs.
		must(t, n.start().Apply(t.Context(), pod, c, config))
		var held []string
		for _, claim := range n.Held(pod, c) {
			for i, d := range claim.ClaimResources {
				same(t, config.CDIDevices[i].Name, d.DeviceName)
				held = append(held, strings.TrimSpace(d.DeviceName+" "+d.GetShareId()))
			}
		}
		same(t, held, want)
		same(t, len(config.CDIDevices), len(want))
		same(t, len(n.Health(pod, c)), 0)
	}
	same(t, n.Holds(pod.UID), true)
	must(t, errors.Join(n.Drivers.Register(t.Context(), driverName, driver.endpoint, []string{api.DRAPluginService}), n.Unprepare(t.Context(), pod.UID)))
	same(t, driver.state(), [2]int{0, 2})
	same(t, n.Holds(pod.UID), false)
}

func TestAClaimThatWouldSkipItsDriverIsRefusedByName(t *testing.T) {
	n := newNode(t)
	n.object.Status.Allocation.Devices.Results[0].SkipNodeOperations = []resourcev1.SkipNodeOperation{resourcev1.SkipNodeOperationAll}
	fails(t, n.Prepare(t.Context(), n.pod("pod"), false), "skipNodeOperations")
}

func TestAPodMayUseOnlyWhatIsMeantForIt(t *testing.T) {
	n := newNode(t)
	driver, pod := n.plug(api.DRAPluginService), n.pod("pod")
	stranger := pod.DeepCopy()
	stranger.UID = "stranger"
	fails(t, n.Prepare(t.Context(), stranger, false), "not allowed to use")
	n.object.Status.ReservedFor = append(n.object.Status.ReservedFor, resourcev1.ResourceClaimConsumerReference{Resource: "podgroups", UID: "group"})
	fails(t, n.Prepare(t.Context(), stranger, false), "DRAWorkloadResourceClaims")

	pod.Spec.ResourceClaims = []v1.PodResourceClaim{{Name: "entry", ResourceClaimTemplateName: new("template")}}
	fails(t, n.Prepare(t.Context(), pod, false), "not created yet")
	pod.Status.ResourceClaimStatuses = []v1.PodResourceClaimStatus{{Name: "entry"}}
	must(t, n.Prepare(t.Context(), pod, false))
	pod.Status.ResourceClaimStatuses[0].ResourceClaimName = new("gpu")
	fails(t, n.Prepare(t.Context(), pod, false), "pod is not owner")
	same(t, driver.state(), [2]int{0, 0})
	n.object.OwnerReferences = []metav1.OwnerReference{{UID: pod.UID, Controller: new(true)}}
	must(t, n.Prepare(t.Context(), pod, false))

	n.object.UID = "another"
	fails(t, n.Prepare(t.Context(), n.pod("next"), false), "different UID claim-uid still exists")
}

func TestAPodWaitsForItsDriverAndLeavesNoRecordMeanwhile(t *testing.T) {
	n := newNode(t)
	pod := n.pod("pod")
	fails(t, n.Prepare(t.Context(), pod, false), "DRA driver gpu.example.com is not registered")
	same(t, len(n.Pods()), 0)
	n.plug(api.DRAPluginService)
	same(t, <-n.refreshed, pod.UID)
	must(t, n.Prepare(t.Context(), pod, false))
}

func TestAFailedPreparationIsUndoneAfterARestartWithNoAPI(t *testing.T) {
	n := newNode(t)
	driver, pod := n.plug(api.DRAPluginService), n.pod("pod")
	driver.complain("half done")
	fails(t, n.Prepare(t.Context(), pod, false), "half done")

	n.object = nil
	fails(t, n.start().Unprepare(t.Context(), pod.UID), "not registered")
	must(t, n.Drivers.Register(t.Context(), driverName, driver.endpoint, []string{api.DRAPluginService}))
	fails(t, n.Unprepare(t.Context(), pod.UID), "half done")
	same(t, n.Pods(), []types.UID{pod.UID})
	driver.complain("")
	must(t, n.Unprepare(t.Context(), pod.UID))
	same(t, driver.state(), [2]int{0, 3})
}

func TestClaimsArePreparedAgainAfterAReboot(t *testing.T) {
	n := newNode(t)
	n.plug(api.DRAPluginService)
	pod := n.pod("pod")
	must(t, n.Prepare(t.Context(), pod, false))
	driver := n.start().plug(api.DRAPluginService)
	must(t, errors.Join(n.Prepare(t.Context(), pod, false), n.Prepare(t.Context(), pod, false)))
	same(t, driver.state(), [2]int{1, 1})
	same(t, n.create(pod, v1.ResourceClaim{Name: "entry"}), []string{"a", "b", "common"})
}

func TestACorruptCheckpointIsRebuiltFromTheContainers(t *testing.T) {
	n := newNode(t)
	n.plug(api.DRAPluginService)
	for _, pod := range []*v1.Pod{n.pod("one"), n.pod("two")} {
		must(t, n.Prepare(t.Context(), pod, false))
		n.create(pod)
	}
	before, err := os.ReadFile(n.path())
	must(t, errors.Join(err, os.WriteFile(n.path(), []byte(`{"Data":"{}","Checksum":1}`), 0o600)))
	after, err := os.ReadFile(n.start().path())
	must(t, err)
	same(t, string(after), string(before))
}

// The file was written by the DRA state package of Kubernetes 1.34.3.
func TestStocksCheckpointIsReadAndWrittenByteForByte(t *testing.T) {
	n := newNode(t)
	text, err := os.ReadFile("testdata/dra_manager_state")
	must(t, errors.Join(err, os.WriteFile(n.path(), text, 0o600)))
	same(t, n.start().create(n.pod("two"), v1.ResourceClaim{Name: "entry"}), []string{"example.com/gpu=a"})
	must(t, errors.Join(os.Remove(n.path()), n.save()))
	written, err := os.ReadFile(n.path())
	must(t, err)
	same(t, string(written), string(text))
}

func TestTheNewestInstanceThatIsConnectedIsCalled(t *testing.T) {
	old, fresh := &instance{driver: driverName, connected: true}, &instance{driver: driverName}
	d := &Drivers{instances: []*instance{old, fresh, {driver: "other", connected: true}}}
	same(t, d.newest(driverName) == old, true)
	fresh.connected = true
	same(t, d.newest(driverName) == fresh, true)
}

func TestTheEndOfOneInstanceLeavesTheOther(t *testing.T) {
	n := newNode(t)
	old, fresh := n.plug(api.DRAPluginService), n.plug(api.DRAPluginService)
	n.Drivers.Deregister(driverName, old.endpoint)
	must(t, n.Prepare(t.Context(), n.pod("pod"), false))
	same(t, fresh.state(), [2]int{1, 1})
	fails(t, n.Drivers.Register(t.Context(), driverName, old.endpoint, []string{"v1alpha4.Node"}), "v1alpha4.Node")
}

// fakeSlices has one slice on node1 for each driver.
type fakeSlices struct {
	mu      sync.Mutex
	drivers sets.Set[string]
	created map[string]time.Time
}

func (f *fakeSlices) left() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	return sets.List(f.drivers)
}

func (f *fakeSlices) List(context.Context, metav1.ListOptions) (*resourcev1.ResourceSliceList, error) {
	list := &resourcev1.ResourceSliceList{}
	for _, name := range f.left() {
		list.Items = append(list.Items, resourcev1.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(f.created[name])}, Spec: resourcev1.ResourceSliceSpec{Driver: name},
		})
	}
	return list, nil
}

func (f *fakeSlices) DeleteCollection(_ context.Context, _ metav1.DeleteOptions, which metav1.ListOptions) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	selector := fields.ParseSelectorOrDie(which.FieldSelector)
	if node, _ := selector.RequiresExactMatch("spec.nodeName"); node != "node1" {
		return errors.New("a node may delete only its own slices")
	}
	for name := range f.drivers {
		if selector.Matches(fields.Set{"spec.nodeName": "node1", "spec.driver": name}) {
			f.drivers.Delete(name)
		}
	}
	return nil
}

func TestOnlyADriverThatStaysAwayLosesItsSlices(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stored := &fakeSlices{drivers: sets.New("never", "crashes", "restarts")}
		d := newDrivers(Options{NodeName: "node1", Slices: stored, Metrics: prometheus.NewRegistry()})
		crashes, restarts := &instance{driver: "crashes", connected: true}, &instance{driver: "restarts", connected: true}
		d.instances = []*instance{crashes, restarts}
		go func() { _ = d.wipeAbsent(t.Context()) }()
		after := func(pause time.Duration, want ...string) {
			t.Helper()
			time.Sleep(pause)
			synctest.Wait()
			same(t, stored.left(), want)
		}
		after(20*time.Second, "crashes", "never", "restarts")
		d.setConnected(crashes, false)
		d.setConnected(restarts, false)
		after(29*time.Second, "crashes", "restarts")
		d.setConnected(restarts, true)
		after(time.Second, "restarts")
		after(time.Hour, "restarts")
		d.setConnected(restarts, false)
		after(wipeDelay, []string{}...)
	})
}

func TestADriverThatHasJustPublishedHasTimeToRegister(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stored := &fakeSlices{drivers: sets.New("starting"), created: map[string]time.Time{"starting": time.Now().Add(wipeDelay - time.Second)}}
		d := newDrivers(Options{NodeName: "node1", Slices: stored, Metrics: prometheus.NewRegistry()})
		go func() { _ = d.wipeAbsent(t.Context()) }()
		time.Sleep(2*wipeDelay - 2*time.Second)
		same(t, stored.left(), []string{"starting"})
		time.Sleep(2 * time.Second)
		same(t, stored.left(), []string{})
	})
}

func TestALivePodNeedsNeitherTheAPINorItsDriverAfterARestart(t *testing.T) {
	n := newNode(t)
	driver, pod := n.plug(api.DRAPluginService), n.pod("pod")
	must(t, n.Prepare(t.Context(), pod, false))
	n.object = nil
	must(t, n.start().Prepare(t.Context(), pod, true))
	same(t, n.create(pod, v1.ResourceClaim{Name: "entry"}), []string{"a", "b", "common"})
	same(t, driver.state(), [2]int{1, 1})
}

func TestALivePodDoesNotTrustARecordWithNoDevices(t *testing.T) {
	n := newNode(t)
	pod := n.pod("pod")
	n.plug(api.DRAPluginService).complain("not now")
	fails(t, n.Prepare(t.Context(), pod, true), "not now")
	fails(t, n.start().Prepare(t.Context(), pod, true), "not registered")
}

func TestAPodGivesUpItsClaimOnADiskThatTakesNoWrite(t *testing.T) {
	n := newNode(t)
	driver, pod := n.plug(api.DRAPluginService), n.pod("pod")
	must(t, n.Prepare(t.Context(), pod, false))
	n.Dir = os.DevNull
	must(t, n.Unprepare(t.Context(), pod.UID))
	same(t, driver.state(), [2]int{0, 2})
}
