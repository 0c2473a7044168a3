package dra

import (
	"context"
	"fmt"
	"math"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	healthalpha "k8s.io/kubelet/pkg/apis/dra-health/v1alpha1"
	api "k8s.io/kubelet/pkg/apis/dra/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/version"
)

func says(name string, health healthapi.HealthStatus, message string, timeout int64) []*healthapi.DeviceHealth {
	return []*healthapi.DeviceHealth{{Device: &healthapi.DeviceIdentifier{DeviceName: name}, Health: health, Message: message, HealthCheckTimeoutSeconds: timeout}}
}

// healthOf describes the health in the status of a container that uses the request "first".
func (n *node) healthOf(pod *v1.Pod) (text string) {
	for _, status := range n.Health(pod, &v1.Container{Resources: v1.ResourceRequirements{Claims: []v1.ResourceClaim{{Name: "entry", Request: "first"}}}}) {
		text += string(status.Name)
		for _, d := range status.Resources {
			text += fmt.Sprintf(" %s:%s(%s)", d.ResourceID, d.Health, ptr.Deref(d.Message, ""))
		}
	}
	return text
}

func (n *node) awaitHealth(pod *v1.Pod, want string) {
	n.Helper()
	for end := time.Now().Add(time.Minute); !strings.Contains(n.healthOf(pod), want); time.Sleep(time.Millisecond) {
		if time.Now().After(end) {
			n.Fatalf("the health is %q, want %q", n.healthOf(pod), want)
		}
	}
}

func TestHealthIsStreamedOnceTheReleaseHasIt(t *testing.T) {
	for _, service := range []string{healthapi.DRAResourceHealthService, healthalpha.DRAResourceHealthService} {
		t.Run(service, func(t *testing.T) {
			n := newNode(t)
			n.gates.Current = version.NewCurrent(version.Oldest)
			driver, pod := n.start().plug(api.DRAPluginService, service), n.pod("pod")
			must(t, n.Prepare(t.Context(), pod, false))
			same(t, n.healthOf(pod), "")
			n.gates.Current.Set(version.Newest)
			driver.health <- says("a", healthapi.HealthStatus_UNHEALTHY, "hot", 0)
			n.awaitHealth(pod, "claim:entry/first a:Unhealthy(hot) common:Unknown()")
			n.Gates.Given = map[string]bool{"ResourceHealthStatusMessage": false}
			n.awaitHealth(pod, "a:Unhealthy()")
			driver.server.Stop()
			n.awaitHealth(pod, "a:Unknown()")
		})
	}
}

func TestTheEndOfOneInstanceKeepsTheOthersReports(t *testing.T) {
	n := newNode(t)
	old, pod := n.plug(api.DRAPluginService, healthapi.DRAResourceHealthService), n.pod("pod")
	must(t, n.Prepare(t.Context(), pod, false))
	fresh := n.plug(api.DRAPluginService, healthapi.DRAResourceHealthService)
	fresh.health <- says("a", healthapi.HealthStatus_HEALTHY, "fresh", 0)
	old.health <- append(says("a", healthapi.HealthStatus_HEALTHY, "old", 0), says("common", healthapi.HealthStatus_HEALTHY, "old", 0)...)
	n.awaitHealth(pod, "a:Healthy(fresh) common:Healthy(old)")
	n.Drivers.Deregister(driverName, old.endpoint)
	n.awaitHealth(pod, "a:Healthy(fresh) common:Unknown()")
}

// following starts a node whose pod has device "a" of a driver with no connection, so that it can run in fake time.
func following(t *testing.T) (n *node, pod *v1.Pod, report func([]*healthapi.DeviceHealth), stop func()) {
	n = newNode(t)
	pod = n.pod("pod")
	n.restore([]claimInfo{{ClaimUID: "uid", ClaimName: "gpu", PodUIDs: sets.New(pod.UID), DriverState: map[string]driverState{driverName: {[]device{{DeviceName: "a"}}}}}})
	must(t, n.save())
	i, drivers, claims := &instance{driver: driverName}, n.Drivers, n.Claims
	drivers.instances = []*instance{i}
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { claims.followHealth(ctx) })
	stop = func() { cancel(); running.Wait(); drivers.instances = nil }
	t.Cleanup(stop)
	return n, pod, func(devices []*healthapi.DeviceHealth) { drivers.record(i, devices) }, stop
}

func TestAReportExpiresUnlessItIsRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, pod, report, _ := following(t)
		after := func(pause time.Duration, want string, wantWoken bool) {
			t.Helper()
			time.Sleep(pause)
			synctest.Wait()
			_, woken := n.woken.LoadAndDelete(pod.UID)
			same(t, fmt.Sprint(n.healthOf(pod), woken), fmt.Sprint("claim:entry/first gpu.example.com//a:"+want, wantWoken))
		}
		after(time.Minute, "Unknown()", true)
		report(says("a", healthapi.HealthStatus_HEALTHY, "fine", -1))
		after(20*time.Second, "Healthy(fine)", true)
		report(says("a", healthapi.HealthStatus_HEALTHY, "fine", 0))
		report(says("other", healthapi.HealthStatus_UNHEALTHY, "", 0))
		after(29*time.Second, "Healthy(fine)", false)
		after(time.Second, "Unknown()", true)
		report(says("a", healthapi.HealthStatus_UNHEALTHY, "", math.MaxInt64))
		after(time.Hour, "Unhealthy()", true)
		report(says("a", healthapi.HealthStatus_UNHEALTHY, "", 5))
		after(5*time.Second, "Unknown()", true)
	})
}

func TestADriverThatStreamsWithoutEndCostsLittle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, pod, report, _ := following(t)
		statuses := sets.New[string]()
		for i := range 300 {
			report(says("a", healthapi.HealthStatus_HEALTHY, fmt.Sprint(i), 0))
			time.Sleep(10 * time.Millisecond)
			statuses.Insert(n.healthOf(pod))
		}
		if len(statuses) > 5 {
			t.Errorf("the pod had %d statuses in 3 seconds", len(statuses))
		}

		flood := says(strings.Repeat("x", 1000), healthapi.HealthStatus_HEALTHY, "", 0)
		for i := range maxReports {
			flood = append(flood, says(fmt.Sprint(i), healthapi.HealthStatus_HEALTHY, "", 0)...)
		}
		report(append(flood, says("a", healthapi.HealthStatus_UNHEALTHY, strings.Repeat("é", 2000), 0)...))
		reports := n.Drivers.instances[0].reports
		same(t, len(reports), maxReports)
		if message := reports[deviceID{driverName, "", "a"}].Message; len(message) != v1.ResourceHealthMessageMaxLength-1 || !utf8.ValidString(message) {
			t.Errorf("a long message became %q", message)
		}
		time.Sleep(defaultHealthTimeout)
		report(nil)
		same(t, len(reports), 0)
	})
}

func TestHealthOutlastsARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, pod, report, stop := following(t)
		for range 10 {
			report(says("a", healthapi.HealthStatus_UNHEALTHY, "hot", 0))
			time.Sleep(10 * time.Second)
		}
		stop()
		same(t, n.start().healthOf(pod), "claim:entry/first gpu.example.com//a:Unhealthy(hot)")
		time.Sleep(20 * time.Second)
		same(t, n.healthOf(pod), "claim:entry/first gpu.example.com//a:Unknown()")
	})
}

func TestAHealthCheckpointThatTheAPIWouldRefuseIsSetAside(t *testing.T) {
	n := newNode(t)
	for health, want := range map[string]int{"Healthy": 1, "Fine": 0} {
		// This is the format of 1.34, which has no timeout and no message.
		text := `{"d":{"Devices":{"p/a":{"PoolName":"p","DeviceName":"a","Health":"` + health + `","LastUpdated":"2000-01-01T00:00:00Z"}}}}`
		must(t, os.WriteFile(n.healthPath(), []byte(text), 0o600))
		same(t, len(n.loadHealth()), want)
	}
}

func TestDevicesWithOneIDAreListedOnce(t *testing.T) {
	n := newNode(t)
	shares := []device{{DeviceName: "a", CDIDeviceIDs: []string{"id"}}, {DeviceName: "b", CDIDeviceIDs: []string{"id"}}}
	n.restore([]claimInfo{{ClaimName: "gpu", PodUIDs: sets.New[types.UID]("pod"), DriverState: map[string]driverState{driverName: {shares}}}})
	n.Drivers.savedReports = map[deviceID]report{{driverName, "", "b"}: {Health: v1.ResourceHealthStatusUnhealthy, LastUpdated: time.Now()}}
	same(t, n.healthOf(n.pod("pod")), "claim:entry/first id:Unhealthy()")
}
