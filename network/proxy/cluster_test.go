package proxy

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"keelson/internal/follower"
	"keelson/internal/kube"
	"keelson/internal/version"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
)

func TestWhatIsServedFollowsTheGatesAndTheRelease(t *testing.T) {
	const endpoints = `{metadata: {labels: {kubernetes.io/service-name: web}}, addressType: IPv4, ports: [{port: 8}], endpoints: [
  {addresses: [10.0.0.1], hints: {forNodes: [{name: here}]}}, {addresses: [10.0.0.2], hints: {forNodes: [{name: there}]}}]}`
	const nearest, all = "10.96.0.1:1 192.0.2.1:1 ", "10.96.0.1:2 192.0.2.1:2 "
	for _, test := range []struct{ gates, labels, in34, in36 string }{
		{"", "", nearest, nearest},
		{"", v1.IsHeadlessService + `: ""`, "and a problem", nearest},
		{"AllowServiceExternalIPs=false", "", "10.96.0.1:1 and a problem", "10.96.0.1:1 and a problem"},
		{"PreferSameTrafficDistribution=false", "", all, all},
		{"AllBeta=false", "", all, nearest},
	} {
		synctest.Test(t, func(t *testing.T) {
			var svc v1.Service
			var slice discoveryv1.EndpointSlice
			command, err := config.Parse([]string{"--feature-gates=" + test.gates})
			if err != nil || yaml.UnmarshalStrict([]byte(endpoints), &slice) != nil || yaml.UnmarshalStrict([]byte(
				"{metadata: {name: web, labels: {"+test.labels+"}}, spec: {clusterIP: 10.96.0.1, externalIPs: [192.0.2.1], ports: [{port: 80}]}}"), &svc) != nil {
				t.Fatalf("%+v is not valid: %v", test, err)
			}
			release := version.NewCurrent(34)
			c := newClusterState(Options{NodeName: "here", Release: release}, command.Config, "iptables", health.NewStatus(0), newMetrics("iptables"))
			go func() { _ = c.followGates(t.Context()) }()
			c.onService(nil, &svc)
			c.onSlice(nil, &slice)
			for _, want := range []string{test.in34, test.in36} {
				synctest.Wait()
				c.takeChanges()
				got := ""
				for _, f := range c.frontends() {
					got += fmt.Sprint(f.IP, ":", len(f.Backends), " ")
				}
				if snapshot, _ := c.model.Snapshot("", "web"); len(snapshot.Problems) > 0 {
					got += "and a problem"
				}
				if got != want {
					t.Errorf("%+v: in %s, the addresses and their numbers of backends are %q", test, release.Release(), got)
				}
				release.Set(36)
			}
		})
	}
}

func TestTheFirstSyncIsAsTheAPIServersRelease(t *testing.T) {
	replies := map[string]string{
		"version":        `{"gitVersion": "v1.36.3"}`,
		"nodes":          `{"apiVersion": "v1", "kind": "NodeList"}`,
		"endpointslices": `{"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSliceList"}`,
		"services": `{"apiVersion": "v1", "kind": "ServiceList", "items": [{"metadata": {"name": "web", "labels": {"` + v1.IsHeadlessService + `": ""}},
			"spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]}}]}`,
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			<-r.Context().Done()
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, replies[path.Base(r.URL.Path)])
	}))
	defer server.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	client, err := kube.New(&rest.Config{Host: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	command, err := config.Parse(nil)
	if err != nil {
		t.Fatal(err)
	}
	c := newClusterState(Options{NodeName: "here", Release: command.Release}, command.Config, "iptables", health.NewStatus(0), newMetrics("iptables"))
	go func() { _ = c.watch(ctx, client, follower.New(client, command.Release, ""), false) }()
	if !c.synced.Wait(ctx) {
		t.Fatal("the lists were not read")
	}
	if c.takeChanges(); len(c.frontends()) != 1 {
		t.Errorf("as %s, the first sync has the frontends %v", command.Release.Release(), c.frontends())
	}
}
