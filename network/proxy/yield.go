package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

// A yielder stops the proxy half while kube-proxy runs on the node, as it does again after
// "kubeadm upgrade". Side by side they would overwrite, or hide, each other's rules.
type yielder struct {
	yielding atomic.Bool
	changed  wake.Signal
}

func newYielder() *yielder { return &yielder{changed: wake.New()} }

func (y *yielder) set(kubeProxyRuns bool) {
	if y.yielding.Swap(kubeProxyRuns) != kubeProxyRuns {
		y.changed.Send()
	}
}

// run takes turns between serve and standBy, and ends one before it starts the other.
func (y *yielder) run(ctx context.Context, serve, standBy func(context.Context) error) error {
	for ctx.Err() == nil {
		yielding, work := y.yielding.Load(), serve
		if yielding {
			work = standBy
		}
		turn, end := context.WithCancel(ctx)
		done := make(chan error, 1)
		go func() { done <- work(turn) }()
		for y.yielding.Load() == yielding {
			select {
			case <-y.changed:
			case err := <-done:
				end()
				return err
			}
		}
		end()
		<-done
	}
	return nil
}

// standBy leaves Services to kube-proxy until ctx ends. Keelson's rules serve until kube-proxy's
// are in place, and must go then, since they follow no change.
func standBy(ctx context.Context, metrics netip.AddrPort) error {
	slog.Warn(`kube-proxy runs on this node, so the proxy half leaves Services to it; "keelson install" moves it off`)
	stopped, write := time.Now(), toKernel("handover of Services to kube-proxy", "")
	defer writes.Report(ctx, write, nil)
	pauses := wait.Backoff{Duration: firstRetry, Factor: 2, Steps: 10, Cap: lastRetry}
	for {
		err := KubeProxySynced(ctx, metrics, stopped)
		// Its configuration may have changed since it was copied, and its metrics be elsewhere.
		if err != nil && !errors.Is(err, errNoRules) {
			if lack := kubeProxyHasRules(ctx); lack == nil {
				err = nil
			} else {
				err = fmt.Errorf("%w; %w", lack, err)
			}
		}
		if err == nil {
			err = RemoveRules(ctx)
		}
		if writes.Report(ctx, write, err); err == nil || !wake.Sleep(ctx, pauses.Step(), nil) {
			break
		}
	}
	<-ctx.Done()
	return nil
}

var errNoRules = errors.New("kube-proxy has written no rules yet")

// kubeProxyHasRules passes if the kernel has kube-proxy's rules, in each family in which Keelson's lead to a backend.
func kubeProxyHasRules(ctx context.Context) error {
	families, err := iptables.StockFamilies(ctx, xtables.System)
	for family, number := range map[ipfamily.Family]uint8{ipfamily.IPv4: unix.NFPROTO_IPV4, ipfamily.IPv6: unix.NFPROTO_IPV6} {
		chains, _ := nfnl.Table{Family: number, Name: "kube-proxy"}.Chains(ctx) // a kernel without nftables has none
		if slices.ContainsFunc(chains, func(chain string) bool { return strings.HasPrefix(chain, "service-") }) {
			families = append(families, family)
		}
	}
	if len(families) == 0 || slices.ContainsFunc(installed(ctx), func(l service.Listing) bool {
		return len(l.Backends) > 0 && !slices.Contains(families, l.Family())
	}) {
		return errors.Join(errors.New("the kernel lacks kube-proxy's rules"), err)
	}
	return nil
}

// KubeProxySynced reads kube-proxy's metrics, and passes once it has written the rules of each address
// family since a time. Its health port cannot tell: that reports an update as soon as it starts.
func KubeProxySynced(ctx context.Context, metrics netip.AddrPort, since time.Time) error {
	if !metrics.IsValid() {
		return errors.New("the proxy's configuration turns off its metrics port")
	}
	host := metrics.String()
	if metrics.Addr().IsUnspecified() {
		host = "localhost:" + strconv.Itoa(int(metrics.Port()))
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+host+"/metrics", nil)
	if err != nil {
		return err
	}
	// A transport of its own goes past any HTTP proxy.
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return fmt.Errorf("read kube-proxy's metrics: %w", err)
	}
	defer func() { _ = reply.Body.Close() }()
	text, err := io.ReadAll(io.LimitReader(reply.Body, 16<<20))
	if err != nil {
		return fmt.Errorf("read kube-proxy's metrics: %w", err)
	}
	return syncedSince(string(text), float64(max(since.UnixMilli(), 0))/1000)
}

func syncedSince(metrics string, seconds float64) error {
	if !strings.Contains(metrics, "kubeproxy_") {
		return errors.New("what answers on kube-proxy's metrics port has none of its metrics")
	}
	families := func(name string, after float64) (labels []string) {
		for line := range strings.Lines(metrics) {
			if rest, ok := strings.CutPrefix(line, "kubeproxy_sync_proxy_rules_"+name); ok {
				family, text, _ := strings.Cut(rest, " ")
				if value, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && value > after {
					labels = append(labels, family)
				}
			}
		}
		return labels
	}
	synced := families("last_timestamp_seconds", seconds)
	for _, family := range families("last_queued_timestamp_seconds", 0) {
		if !slices.Contains(synced, family) {
			return fmt.Errorf("%w %s", errNoRules, family)
		}
	}
	if len(synced) == 0 {
		return errNoRules
	}
	return nil
}
