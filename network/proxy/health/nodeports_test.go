package health

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

func expect(t *testing.T, host, want string) {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: dataplanetest.Timeout}
	got := "no reply"
	if response, err := client.Get("http://" + host + ":31000/healthz"); err == nil {
		body, _ := io.ReadAll(response.Body) // a short body fails the comparison
		_ = response.Body.Close()
		got = fmt.Sprintln(response.StatusCode, response.Header.Get("X-Load-Balancing-Endpoint-Weight"), strings.Join(strings.Fields(string(body)), ""))
	}
	if !strings.HasPrefix(got, want) {
		t.Errorf("%s: got %s, want %s", host, got, want)
	}
}

func TestAHealthCheckNodePortFollowsItsService(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	status := NewStatus(0)
	ports := NewNodePorts(status)
	defer ports.Close()
	check := service.Frontend{
		Address: service.Address{IP: ipfamily.IPv4.Any(), Port: 31000, Protocol: service.TCP},
		Kind:    service.HealthCheck, Service: "shop/web", Backends: make([]service.Backend, 2),
	}
	held, err := net.Listen("tcp4", ":31000")
	if err != nil {
		t.Fatal(err)
	}
	ports.Replace(t.Context(), service.Settings{NodePortAddresses: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")}}, []service.Frontend{check})
	_ = held.Close()
	ports.Retry(t.Context())
	expect(t, "127.0.0.1", `200 2 {"service":{"namespace":"shop","name":"web"},"localEndpoints":2,"serviceProxyHealthy":true}`)
	expect(t, "127.0.0.2", "no reply")

	status.Queued()
	expect(t, "127.0.0.1", "503 2")
	status.Updated()
	check.Backends = nil
	ports.Update(t.Context(), []service.Frontend{check}, nil)
	expect(t, "127.0.0.1", "503 0")
	ports.Replace(t.Context(), service.Settings{}, nil)
	expect(t, "127.0.0.1", "no reply")
}
