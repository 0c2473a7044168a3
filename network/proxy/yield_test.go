package proxy

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"testing/synctest"

	"keelson/internal/ipfamily"
	"keelson/internal/writes"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

func TestKubeProxyIsSyncedOnceEachFamilyIs(t *testing.T) {
	const queued, synced = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
	const four, six = "{ip_family=\"IPv4\"} 1.7e+09\n", "{ip_family=\"IPv6\"} 1.7e+09\n"
	for metrics, want := range map[string]bool{
		"":                  false,
		synced + " 0\n":     false,
		synced + " 1e+09\n": false,
		queued + four + queued + six + synced + six:                 false,
		queued + four + queued + six + synced + six + synced + four: true,
	} {
		if err := syncedSince(metrics, 1.6e9); (err == nil) != want {
			t.Errorf("%q: got %v", metrics, err)
		}
	}
}

func TestServingAndStandingByNeverOverlap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var history []string
		broken, fail := errors.New("broken"), make(chan struct{})
		work := func(name string) func(context.Context) error {
			return func(ctx context.Context) error {
				history = append(history, name)
				select {
				case <-fail:
					return broken
				case <-ctx.Done():
					history = append(history, "end")
					return ctx.Err()
				}
			}
		}
		y, done := newYielder(), make(chan error)
		go func() { done <- y.run(t.Context(), work("serve"), work("stand-by")) }()
		for _, kubeProxyRuns := range []bool{false, true, true, false} {
			synctest.Wait()
			y.set(kubeProxyRuns)
		}
		synctest.Wait()
		close(fail)
		if err, got := <-done, strings.Join(history, " "); !errors.Is(err, broken) || got != "serve end stand-by end serve" {
			t.Errorf("got %v after %q", err, got)
		}
	})
}

func TestStandingByHoldsNothingBackAndNeedsNoMetrics(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	captureLog(t)
	n, own := dataplanetest.NewNetwork(t), nftables.New(dataplanetest.Settings())
	ip := n.A.IP(ipfamily.IPv4)
	shell := func(script string) string {
		output, err := exec.CommandContext(t.Context(), "sh", "-ec", script).CombinedOutput()
		if err != nil {
			t.Fatalf("%s: %v: %s", script, err, output)
		}
		return string(output)
	}
	for _, kubeProxy := range []string{
		"nft 'add table ip kube-proxy; add chain ip kube-proxy service-web'",
		"nft delete table ip kube-proxy; iptables -t nat -N KUBE-SERVICES; iptables -t nat -N KUBE-SVC-WEB; iptables -t nat -A KUBE-SERVICES -j KUBE-SVC-WEB",
	} {
		must(t, own.Replace(t.Context(), []service.Frontend{{
			Address: service.Address{IP: ip.Next(), Port: 80, Protocol: service.TCP}, Service: "shop/web", Backends: []service.Backend{{IP: ip, Port: 80}},
		}}))
		shell("nft 'add table ip kube-proxy; delete table ip kube-proxy; add table ip kube-proxy'")
		proxy, err := New(Options{ConfigFile: writeFile(t, proxyConfig), Connection: connection(t, kubeconfig), NodeName: "here"})
		must(t, err)
		proxy.Yield(true)
		failures, stopped := writes.New(), make(chan error)
		ctx, cancel := context.WithCancel(writes.With(t.Context(), failures))
		go func() { stopped <- proxy.Run(ctx) }()
		state := func() string {
			return fmt.Sprint(len(installedFrontends(t.Context())), " served, failing: ", failures.List())
		}
		eventually(t, "1 served, failing: [handover", state)
		select {
		case <-proxy.Synced():
		default:
			t.Error("the node's readiness waits for kube-proxy")
		}
		shell(kubeProxy)
		eventually(t, "0 served, failing: []", state)
		cancel()
		must(t, <-stopped)
	}
}

func TestAProxyThatStandsBySaysSo(t *testing.T) {
	p := &Proxy{yielder: newYielder()}
	p.Yield(true)
	if _, err := p.ServiceNames("shop"); !strings.Contains(fmt.Sprint(err), "kube-proxy serves") || !strings.Contains(p.Status(), "kube-proxy") {
		t.Errorf("got %v, and the status %q", err, p.Status())
	}
}
