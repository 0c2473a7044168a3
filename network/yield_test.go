package network

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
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
