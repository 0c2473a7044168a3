package proxy

import (
	"context"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
)

// startProxy runs a proxy on a fake API server's port, until stop is called.
func startProxy(t *testing.T, configFile, checkpoint string) (stop func()) {
	proxy, err := New(Options{ConfigFile: configFile, Connection: connection(t, kubeconfig), NodeName: "here"})
	must(t, err)
	proxy.checkpointFile = checkpoint
	ctx, cancel := context.WithCancel(t.Context())
	stopped := make(chan error, 1)
	go func() { stopped <- proxy.Run(ctx) }()
	return func() {
		cancel()
		must(t, <-stopped)
	}
}

func serveAPI(t *testing.T, api *fakeAPI) *http.Server {
	listener, err := net.Listen("tcp", "127.0.0.1:6443")
	must(t, err)
	server := &http.Server{Handler: api}
	go func() { _ = server.Serve(listener) }()
	return server
}

func TestHealthPortsAnswerAsBeforeARestartWhileTheRulesLast(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	captureLog(t)
	n, api := dataplanetest.NewNetwork(t), &fakeAPI{changed: make(chan struct{})}
	api.send("ADDED", "nodes", testNode())
	api.send("ADDED", "services", webService())
	api.send("ADDED", "endpointslices", webSlice("here", n.A.IP(ipfamily.IPv4)))
	file, checkpoint := writeFile(t, strings.Replace(proxyConfig, "clusterCIDR", "mode: nftables, clusterCIDR", 1)), filepath.Join(t.TempDir(), "answers")
	healthz, check := get("127.0.0.1:10256/healthz"), get("10.100.0.1:31000/healthz")
	saved := func() string { text, _ := os.ReadFile(checkpoint); return string(text) }
	restartWithoutAPI := func(once, firstAnswer string) (stop func()) {
		t.Helper()
		server, stop := serveAPI(t, api), startProxy(t, file, checkpoint)
		eventually(t, once, saved)
		stop()
		must(t, server.Close())
		stop = startProxy(t, file, checkpoint)
		var got string
		eventually(t, "nodeEligible", func() string { got = healthz(); return got })
		if !strings.HasPrefix(got, firstAnswer) {
			t.Errorf("the first answer is %s, want %s", got, firstAnswer)
		}
		return stop
	}

	api.send("MODIFIED", "nodes", testNode(v1.Taint{Key: taintToBeDeleted}))
	restartWithoutAPI(`"nodeEligible":false`, "503")()

	api.send("MODIFIED", "nodes", testNode())
	defer restartWithoutAPI(`"nodeEligible":true`, "200")()
	eventually(t, `"localEndpoints": 1`, check)
	eventually(t, "200 OK", check)

	must(t, RemoveRules(t.Context()))
	eventually(t, "503", healthz)
	eventually(t, "connection refused", check)
}
