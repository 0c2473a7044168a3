package proxy

import (
	"fmt"
	"slices"
	"testing"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/types"
)

func TestSavedEndpointsFollowThisNodesPods(t *testing.T) {
	saved := &discoveryv1.EndpointSlice{AddressType: discoveryv1.AddressTypeIPv4}
	for i, e := range [][2]string{{"here", "moved"}, {"here", "unready"}, {"here", "not started"}, {"there", "remote"}} {
		saved.Endpoints = append(saved.Endpoints, discoveryv1.Endpoint{
			Addresses: []string{fmt.Sprint("10.0.0.", i)}, Conditions: discoveryv1.EndpointConditions{Ready: new(true)},
			NodeName: &e[0], TargetRef: &v1.ObjectReference{Kind: "Pod", UID: types.UID(e[1])},
		})
	}
	var got []string
	for _, e := range readdress(saved, "here", map[types.UID]localPod{
		"moved":   {[]v1.PodIP{{IP: "fd00::7"}, {IP: "10.0.0.7"}}, true},
		"unready": {[]v1.PodIP{{IP: "10.0.0.2"}}, false},
	}).Endpoints {
		got = append(got, fmt.Sprint(e.Addresses, " ", *e.Conditions.Ready))
	}
	if want := []string{"[10.0.0.7] true", "[10.0.0.2] false", "[10.0.0.3] true"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if saved.Endpoints[0].Addresses[0] != "10.0.0.0" {
		t.Error("the kept slice was changed")
	}
}
