package proxy

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

func TestDefaultPodCIDRsWithoutAConfiguration(t *testing.T) {
	for _, c := range []struct {
		kubeadm         string
		podsInNodeCIDRs bool
		want            string
	}{
		{"networking: {podSubnet: '10.244.0.0/16,fd00::/56', serviceSubnet: 10.96.0.0/12}", true, "[10.244.0.0/16 fd00::/56]"},
		{"networking: {podSubnet: 192.168.0.0/16}", false, "[192.168.0.0/16]"},
		{"networking: {serviceSubnet: 10.96.0.0/12}", true, "[10.244.1.0/24]"},
		{"", false, "[]"},
		{"{", false, "[]"},
	} {
		node := nodeInfo{podCIDRs: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}, clusterCIDRs: parseSubnets(podSubnets(c.kubeadm))}
		if got := fmt.Sprint(node.defaultPodCIDRs(c.podsInNodeCIDRs)); got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

type fakeStore struct {
	kube.OfflineStore
	items             map[string][]byte
	complete, offline bool
}

func (s *fakeStore) Put(name string, data []byte)     { s.items = map[string][]byte{name: data} }
func (s *fakeStore) Retain(map[string]bool)           { s.complete = true }
func (s *fakeStore) Items() (map[string][]byte, bool) { return s.items, s.complete }
func (s *fakeStore) Offline() bool                    { return s.offline }

func TestARequestThatFailsDoesNotMeanThatThereIsNoPodSubnet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const subnet = "[10.244.0.0/16]"
		timeout, refusal := context.DeadlineExceeded, apierrors.NewForbidden(v1.Resource("configmaps"), "", nil)
		check := func(name string, store kube.OfflineStore, want string, outcomes ...error) {
			c, got := &clusterState{changed: wake.New()}, ""
			c.fetchClusterCIDRs(t.Context(), func(context.Context) (*v1.ConfigMap, error) {
				err := outcomes[0]
				outcomes = outcomes[1:]
				return &v1.ConfigMap{Data: map[string]string{"ClusterConfiguration": "networking: {podSubnet: 10.244.0.0/16}"}}, err
			}, store, sync.OnceFunc(func() { got = fmt.Sprint(c.node.clusterCIDRs, len(outcomes)) }))
			if got != want || len(outcomes) > 0 {
				t.Errorf("%s: the first rules have the subnet, and requests to come, %q; want %q", name, got, want)
			}
		}
		store := &fakeStore{}
		check("no copy", nil, subnet+" 0", timeout, nil)
		check("not kubeadm's cluster", nil, "[] 0", refusal)
		check("offline with nothing kept", &fakeStore{offline: true}, "[] 2", timeout, nil)
		check("nothing kept", store, subnet+" 0", timeout, nil)
		check("kept", store, subnet+" 1", timeout, nil)
		store.offline = true
		check("offline", store, subnet+" 3", timeout, refusal, nil)
	})
}
