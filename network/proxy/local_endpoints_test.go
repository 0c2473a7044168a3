package proxy

import (
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func sliceOfPod(service, node string, conditions discoveryv1.EndpointConditions) *discoveryv1.EndpointSlice {
	return &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: "shop", Name: service, Labels: map[string]string{discoveryv1.LabelServiceName: service}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports:       []discoveryv1.EndpointPort{{Port: new(int32(80))}},
		Endpoints: []discoveryv1.Endpoint{
			{Addresses: []string{"10.244.1.2"}, NodeName: &node, TargetRef: &v1.ObjectReference{UID: "pod"}, Conditions: conditions},
			{Addresses: []string{"10.244.1.3"}, NodeName: &node},
		},
	}
}

func conditions(ready, serving, terminating bool) discoveryv1.EndpointConditions {
	return discoveryv1.EndpointConditions{Ready: &ready, Serving: &serving, Terminating: &terminating}
}

func TestWhichEndpointsAreThisNodesPods(t *testing.T) {
	for name, test := range map[string]struct {
		slice *discoveryv1.EndpointSlice
		want  []localEndpoint
	}{
		"ready":                     {sliceOfPod("a", "here", conditions(true, true, false)), []localEndpoint{{"pod", true}}},
		"no conditions":             {sliceOfPod("a", "here", discoveryv1.EndpointConditions{}), []localEndpoint{{"pod", true}}},
		"terminating":               {sliceOfPod("a", "here", conditions(false, true, true)), []localEndpoint{{"pod", false}}},
		"published and terminating": {sliceOfPod("a", "here", conditions(true, false, true)), []localEndpoint{{"pod", false}}},
		"not ready":                 {sliceOfPod("a", "here", conditions(false, false, false)), nil},
		"on another node":           {sliceOfPod("a", "there", conditions(true, true, false)), nil},
		"deleted":                   {nil, nil},
	} {
		if got := localEndpointsOf(test.slice, "here"); !slices.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestAPodIsRemovedOnceEverySliceAndTheKernelHaveLetItGo(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, _ *fakeKernel, _ *logBuffer) {
		a, b := sliceOfPod("a", "here", conditions(true, true, false)), sliceOfPod("b", "here", conditions(true, true, false))
		c.onSlice(nil, a)
		c.onSlice(nil, b)
		var removed atomic.Bool
		go func() { removed.Store(c.local.awaitRemoval(t.Context(), "pod")) }()
		expect := func(when string, listed, gone bool) {
			t.Helper()
			if synctest.Wait(); c.local.lists("pod") != listed || removed.Load() != gone {
				t.Fatalf("%s: listed %t and removed %t, want %t and %t", when, c.local.lists("pod"), removed.Load(), listed, gone)
			}
		}
		c.onSlice(a, sliceOfPod("a", "here", conditions(false, true, true)))
		c.local.beginSync()()
		expect("while one slice has it as ready", true, false)
		c.onSlice(b, nil)
		expect("before the rules are written", true, false)
		c.synced.Open()
		expect("after that", true, true)
		c.onSlice(a, nil)
		expect("with no slice", false, true)
		if len(c.local.bySlice) > 0 {
			t.Errorf("slices are still remembered: %v", c.local.bySlice)
		}
	})
}
