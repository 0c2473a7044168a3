package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/network/proxy/iptables"
	"keelson/network/proxy/service"
)

var errNoRules = errors.New("kube-proxy has written no rules yet")

// kubeProxyHasRules returns nil if the kernel has kube-proxy's rules in each family in which Keelson's lead to a
// backend.
func kubeProxyHasRules(ctx context.Context) error {
	families, err := iptables.StockFamilies(ctx)
	for _, family := range []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6} {
		chains, _ := nfnl.Table{Family: family.AF(), Name: "kube-proxy"}.Chains(ctx) // a kernel without nftables has none
		if slices.ContainsFunc(chains, func(chain string) bool { return strings.HasPrefix(chain, "service-") }) {
			families = append(families, family)
		}
	}
	if len(families) == 0 || slices.ContainsFunc(installedFrontends(ctx), func(l service.Listing) bool {
		return len(l.Backends) > 0 && !slices.Contains(families, l.Family())
	}) {
		return errors.Join(errors.New("the kernel lacks kube-proxy's rules"), err)
	}
	return nil
}

// KubeProxySynced returns nil if kube-proxy's metrics show that it has written the rules of each IP family since a
// time. Its health port cannot tell, since that reports an update as soon as kube-proxy starts.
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
	// A new Transport ignores HTTP_PROXY.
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
