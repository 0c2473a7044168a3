package takeover

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/cmd/keelson/internal/poll"
	"keelson/network/proxy"
	proxyconfig "keelson/network/proxy/config"
)

// waitForHealthy waits until the unit runs program, and the same process has been healthy for minHealthy.
func (s *survey) waitForHealthy(ctx context.Context, program string) error {
	began := time.Now()
	var pid string
	var since time.Time
	var exited error
	lastSeen := began
	err := poll.Until(ctx, s.timeout, func(ctx context.Context) error {
		running := s.mainProcess(ctx)
		err := fmt.Errorf("%s does not run %s", unitName, program)
		if filepath.Base(running.program) == filepath.Base(program) {
			err = s.healthy(ctx, began)
			lastSeen = time.Now()
		} else if time.Since(lastSeen) > 3*s.minHealthy {
			// Give up early, before the node's lease expires.
			exited = err
			return nil
		}
		if err != nil {
			pid = ""
			return err
		}
		if running.pid != pid {
			pid, since = running.pid, time.Now()
		}
		if time.Since(since) < s.minHealthy {
			return errors.New("it does not stay up")
		}
		return nil
	})
	return errors.Join(err, exited)
}

func (s *survey) healthy(ctx context.Context, began time.Time) error {
	if s.cfg != nil && *s.cfg.HealthzPort > 0 {
		if _, err := fetch(ctx, s.cfg.HealthzBindAddress, int(*s.cfg.HealthzPort), "/healthz"); err != nil {
			return err
		}
	}
	if s.node == nil {
		return nil
	}
	// Until the new agent has renewed the lease, the Node's status is still the old agent's.
	lease, err := s.asNode.Leases(v1.NamespaceNodeLease).Get(ctx, s.node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Time.Before(began) {
		return errors.New("it has not renewed the node's lease")
	}
	node, err := s.asNode.Nodes().Get(ctx, s.node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if now := readiness(node); now.Status != v1.ConditionTrue && readiness(s.node).Status == v1.ConditionTrue {
		return fmt.Errorf("the node is no longer Ready: %s", now.Message)
	}
	return nil
}

func readiness(node *v1.Node) v1.NodeCondition {
	if i := slices.IndexFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady }); i >= 0 {
		return node.Status.Conditions[i]
	}
	return v1.NodeCondition{}
}

// fetch gets a page from one of this node's own ports. It ignores HTTP_PROXY.
func fetch(ctx context.Context, address string, port int, path string) ([]byte, error) {
	if ip := net.ParseIP(address); ip.IsUnspecified() {
		address = "localhost"
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	url := "http://" + net.JoinHostPort(address, strconv.Itoa(port)) + path
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	reply, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", url, err)
	}
	defer func() { _ = reply.Body.Close() }()
	body, err := io.ReadAll(io.LimitReader(reply.Body, 16*maxFileSize))
	if err == nil && reply.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %.200q", url, reply.Status, body)
	}
	return body, err
}

// keelsonServes returns nil if the proxy half has written its rules. kube-proxy must have left, since it uses the same
// port.
func keelsonServes(ctx context.Context, cfg *proxyconfig.Config) error {
	body, err := fetch(ctx, cfg.HealthzAddress.Addr().String(), int(cfg.HealthzAddress.Port()), "/livez")
	if err != nil {
		return err
	}
	var report struct{ LastUpdated time.Time }
	if err := json.Unmarshal(body, &report); err != nil {
		return err
	}
	if report.LastUpdated.IsZero() {
		return errors.New("the proxy half has written no rules yet")
	}
	return nil
}

func (s *survey) waitForKubeProxy(ctx context.Context) error {
	cfg, err := proxyconfig.Load(s.proxyFile)
	if err != nil {
		return err
	}
	return poll.Until(ctx, s.timeout, func(ctx context.Context) error {
		return proxy.KubeProxySynced(ctx, cfg.MetricsAddress, time.Time{})
	})
}
