package proxy

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/network/proxy/dataplanetest"
)

func TestAServiceKeepsAFewKilobytes(t *testing.T) {
	const services, allowed = 1000, 5 << 10
	for _, mode := range []string{"iptables", "nftables"} {
		t.Run(mode, func(t *testing.T) {
			if !dataplanetest.InNode(t) {
				return
			}
			if _, err := chooseMode(t.Context(), mode); err != nil {
				t.Skip(err)
			}
			api := &fakeAPI{changed: make(chan struct{})}
			api.send("ADDED", "nodes", testNode())
			for i := range services {
				addService(api, i)
			}
			listener, err := net.Listen("tcp", "127.0.0.1:6443")
			must(t, err)
			go func() { _ = http.Serve(listener, api) }()
			proxy, err := New(Options{ConfigFile: writeFile(t, proxyConfig), Mode: mode, Connection: connection(t, kubeconfig), NodeName: "here"})
			must(t, err)
			proxy.checkpointFile = filepath.Join(t.TempDir(), "answers")
			before := liveHeapBytes()
			go func() { _ = proxy.Run(t.Context()) }()
			select {
			case <-proxy.Synced():
			case <-time.After(30 * dataplanetest.Timeout):
				t.Fatal("no first sync")
			}
			// What the removal of leftovers takes is soon garbage too.
			eventually(t, "within bounds", func() string {
				each := (liveHeapBytes() - before) / services
				if t.Logf("each Service keeps %d bytes", each); each > allowed {
					return "too much"
				}
				return "within bounds"
			})
		})
	}
}

func liveHeapBytes() int64 {
	runtime.GC() // pools outlive one collection
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// addService adds a numbered Service with five endpoints on another node.
func addService(api *fakeAPI, number int) {
	name, high, low := fmt.Sprint("service-", number), byte(number>>8), byte(number)
	api.send("ADDED", "services", &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
		Spec:       v1.ServiceSpec{ClusterIP: netip.AddrFrom4([4]byte{10, 200, high, low}).String(), Ports: []v1.ServicePort{{Port: 80}}},
	})
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: "shop", Name: name + "-1", Labels: map[string]string{discoveryv1.LabelServiceName: name}},
		AddressType: discoveryv1.AddressTypeIPv4, Ports: []discoveryv1.EndpointPort{{Port: new(int32(8080))}},
	}
	for i := range byte(5) {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{netip.AddrFrom4([4]byte{10, 1 + i, high, low}).String()}, NodeName: new("there")})
	}
	api.send("ADDED", "endpointslices", slice)
}
