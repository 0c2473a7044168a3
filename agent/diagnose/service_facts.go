package diagnose

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"keelson/network/service"
	"keelson/why"
)

const (
	// mostKnocks and knockTimeout bound the connections that show whether a Service's backends listen.
	mostKnocks, knockTimeout = 8, 2 * time.Second
	// kernelTimeout allows for the rules of a large cluster.
	kernelTimeout = 15 * time.Second
)

// A Proxy is the proxy half.
type Proxy interface {
	ServiceNames(namespace string) ([]string, error)
	Service(namespace, name string) (picture service.Picture, served bool, err error)
	Kernel(ctx context.Context) (mode string, _ []service.Listing, _ error)
}

// A PodNetwork is the way into the pods' network.
type PodNetwork struct {
	// Namespace returns the path of a sandbox's network namespace.
	Namespace func(ctx context.Context, sandboxID string) (string, error)
}

var errNoProxy = errors.New("this node's Services are left to another program: Keelson runs without --proxy-config or --proxy-mode")

func (s Sources) services(r *http.Request) (reports []why.Report, _ error) {
	if s.Proxy == nil {
		return nil, errNoProxy
	}
	names, err := s.Proxy.ServiceNames(r.PathValue("namespace"))
	for _, name := range names {
		reports = append(reports, why.Report{Kind: "Service", Namespace: r.PathValue("namespace"), Name: name})
	}
	return reports, err
}

func (s Sources) service(r *http.Request) ([]why.Report, error) {
	if s.Proxy == nil {
		return nil, errNoProxy
	}
	f := serviceFacts{namespace: r.PathValue("namespace"), name: r.PathValue("name")}
	ctx, cancel := context.WithTimeout(r.Context(), kernelTimeout)
	defer cancel()
	// A change may be on its way to the kernel, so only a difference that lasts counts.
	for try := range 3 {
		time.Sleep(time.Duration(try) * 100 * time.Millisecond)
		picture, served, err := s.Proxy.Service(f.namespace, f.name)
		if err != nil {
			return nil, err
		} else if !served {
			return nil, fmt.Errorf("the proxy has no Service %s/%s: it does not exist, has no cluster IP, or is labelled for another proxy", f.namespace, f.name)
		}
		f.Picture = picture
		if f.mode, f.kernel, f.unreadable = s.Proxy.Kernel(ctx); f.unreadable != nil || len(f.differences()) == 0 {
			break
		}
	}
	for _, d := range s.Dossiers() {
		if d.Pod.Namespace == f.namespace && !d.Gone {
			f.pods = append(f.pods, d.Pod)
		}
	}
	f.knocks = knock(r.Context(), f.Frontends)
	return []why.Report{explainService(f)}, nil
}

// knock opens and closes a connection to the first TCP backends of each port, and sends nothing.
func knock(ctx context.Context, frontends []service.Frontend) map[netip.AddrPort]error {
	var backends []netip.AddrPort
	for _, f := range frontends {
		if all := backendsOf(f); f.Protocol == service.TCP && f.Kind == service.ClusterIP {
			backends = append(backends, all[:min(len(all), mostKnocks)]...)
		}
	}
	outcomes := make([]error, len(backends))
	var knocking sync.WaitGroup
	for i, backend := range backends {
		knocking.Go(func() {
			var conn net.Conn
			if conn, outcomes[i] = (&net.Dialer{Timeout: knockTimeout}).DialContext(ctx, "tcp", backend.String()); conn != nil {
				_ = conn.Close()
			}
		})
	}
	knocking.Wait()
	knocks := map[netip.AddrPort]error{}
	for i, backend := range backends {
		knocks[backend] = outcomes[i]
	}
	return knocks
}
