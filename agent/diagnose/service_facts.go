package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"keelson/agent/pod"
	"keelson/internal/diagnosis"
	"keelson/internal/ipfamily"
	"keelson/internal/netns"
	"keelson/internal/nfnl"
	"keelson/internal/podspec"
	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

const (
	dialTimeout = 2 * time.Second
	// maxClients is how many pods are asked for their network namespace, until one can be used.
	maxClients = 32
	// kernelTimeout allows for the rules of a large cluster.
	kernelTimeout = 15 * time.Second
)

// A Proxy is the proxy half.
type Proxy interface {
	ServiceNames(namespace string) ([]string, error)
	Service(namespace, name string) (model service.Snapshot, served bool, err error)
	Kernel(ctx context.Context) (mode string, _ []service.Listing, _ error)
	FailingWrites(namespace, name string) []writes.Failure
	ForwardingDrops(context.Context, ipfamily.Family) []string
}

// A PodNetwork finds the network namespaces of pods.
type PodNetwork struct {
	// Namespace returns the path of a sandbox's network namespace.
	Namespace func(ctx context.Context, sandboxID string) (string, error)
}

var errNoProxy = errors.New("this node's Services are left to another program: Keelson runs without --proxy-config or --proxy-mode")

func (s Sources) services(r *http.Request) (reports []diagnosis.Report, _ error) {
	if s.Proxy == nil {
		return nil, errNoProxy
	}
	names, err := s.Proxy.ServiceNames(r.PathValue("namespace"))
	for _, name := range names {
		reports = append(reports, diagnosis.Report{Kind: "Service", Namespace: r.PathValue("namespace"), Name: name})
	}
	return reports, err
}

func (s Sources) service(r *http.Request) ([]diagnosis.Report, error) {
	if s.Proxy == nil {
		return nil, errNoProxy
	}
	f := serviceFacts{namespace: r.PathValue("namespace"), name: r.PathValue("name"), asked: time.Now()}
	ctx, cancel := context.WithTimeout(r.Context(), kernelTimeout)
	defer cancel()
	// A change may be on its way to the kernel, so only a difference that lasts counts.
	for try := range 3 {
		time.Sleep(time.Duration(try) * 100 * time.Millisecond)
		model, served, err := s.Proxy.Service(f.namespace, f.name)
		if err != nil {
			return nil, err
		} else if !served {
			return nil, fmt.Errorf("the proxy has no Service %s/%s: it does not exist, is labelled for another proxy, or has no cluster IP. "+
				"A headless or ExternalName Service is only a name in DNS, which was not tried: look it up from a pod", f.namespace, f.name)
		}
		f.Snapshot = model
		if f.mode, f.kernel, f.unreadable = s.Proxy.Kernel(ctx); f.unreadable != nil || len(f.differences()) == 0 {
			break
		}
	}
	for _, d := range s.Diagnostics() {
		if d.Pod.Namespace == f.namespace && !d.Gone {
			f.pods = append(f.pods, d.Pod)
		}
	}
	f.failing = s.Proxy.FailingWrites(f.namespace, f.name)
	f.dials = dialAll(r.Context(), f.fromNode(), func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", to.String())
	})
	f.client = s.tryFromPod(r.Context(), f)
	f.drops = s.forwardingDrops(r.Context(), f)
	return []diagnosis.Report{explainService(f)}, nil
}

// forwardingDrops reads the node's firewall for each family in which no pod got through.
func (s Sources) forwardingDrops(ctx context.Context, f serviceFacts) (drops []string) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	for _, family := range []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6} {
		if slices.ContainsFunc(f.toTry(), func(frontend service.Frontend) bool {
			err, tried := f.client.dials[addressOf(frontend)]
			return frontend.Family() == family && (!tried || err != nil ||
				slices.ContainsFunc(firstBackends(frontend), func(b netip.AddrPort) bool { return f.client.dials[b] != nil }))
		}) {
			drops = append(drops, s.Proxy.ForwardingDrops(ctx, family)...)
		}
	}
	return drops
}

// tryFromPod connects from the network of one of this node's pods. It runs nothing in the pod.
func (s Sources) tryFromPod(ctx context.Context, f serviceFacts) client {
	candidates := clientsFor(s.Diagnostics(), f.Snapshot, f.namespace)
	lookupCtx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var none client
	for _, d := range candidates[:min(len(candidates), maxClients)] {
		c := client{name: "pod " + podspec.Name(d.Pod).String()}
		addresses := f.fromPod(ipsOf(d))
		if len(addresses) == 0 {
			none.unavailable = cmp.Or(none.unavailable, c.name+unsuited)
			continue
		}
		var redirects bool
		path, err := s.PodNetwork.Namespace(lookupCtx, d.Runtime.Sandboxes[0].ID)
		if err == nil {
			redirects, err = mayRedirect(lookupCtx, path)
		}
		if redirects {
			none.unavailable = cmp.Or(none.unavailable, c.name+" has nat rules of its own, which may hand every connection to a sidecar")
			continue
		} else if err == nil {
			c.dials = dialAll(ctx, addresses, func(ctx context.Context, to netip.AddrPort) (net.Conn, error) { return netns.Dial(ctx, path, to) })
			// A pod that has gone meanwhile says nothing of the Service.
			if err = netns.Do(path, func() error { return nil }); err == nil {
				return c
			}
		}
		none.unavailable = cmp.Or(none.unavailable, fmt.Sprintf("the network of %s cannot be examined (%v)", c.name, err))
	}
	return none
}

// clientsFor returns the pods from whose network a Service can be tried, the most suitable first.
func clientsFor(all []pod.Diagnostics, model service.Snapshot, namespace string) []pod.Diagnostics {
	all = slices.DeleteFunc(slices.Clone(all), func(d pod.Diagnostics) bool {
		// A pod of another runtime class, such as gVisor, may have a network stack of its own.
		return d.Terminating || d.Gone || d.Pod.Spec.HostNetwork || d.Pod.Spec.RuntimeClassName != nil ||
			len(d.Runtime.Sandboxes) == 0 || !d.Runtime.Sandboxes[0].Ready || len(d.Pod.Status.PodIPs) == 0
	})
	rank := func(d pod.Diagnostics) (rank int) {
		own := ipsOf(d)
		if slices.ContainsFunc(model.Endpoints, func(e service.Endpoint) bool { return slices.Contains(own, e.IP) }) {
			rank++
		}
		// A NetworkPolicy is more likely to keep out another namespace on purpose.
		if d.Pod.Namespace != namespace {
			rank += 2
		}
		return rank
	}
	// A second container may be a mesh's, which takes every connection itself.
	containers := func(d pod.Diagnostics) int { return len(d.Pod.Spec.Containers) + len(d.Pod.Spec.InitContainers) }
	slices.SortFunc(all, func(a, b pod.Diagnostics) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(containers(a), containers(b)), cmp.Compare(a.Pod.Name, b.Pod.Name))
	})
	return all
}

func ipsOf(d pod.Diagnostics) (ips []netip.Addr) {
	for _, text := range d.Pod.Status.PodIPs {
		if ip, err := netip.ParseAddr(text.IP); err == nil {
			ips = append(ips, ip)
		}
	}
	return ips
}

// dialAll opens and closes a connection to each address, and sends nothing.
func dialAll(ctx context.Context, addresses []netip.AddrPort, dial func(context.Context, netip.AddrPort) (net.Conn, error)) map[netip.AddrPort]error {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	outcomes := make([]error, len(addresses))
	var dialing sync.WaitGroup
	for i, address := range addresses {
		dialing.Go(func() {
			var conn net.Conn
			if conn, outcomes[i] = dial(ctx, address); conn != nil {
				_ = conn.Close()
			}
		})
	}
	dialing.Wait()
	dials := map[netip.AddrPort]error{}
	for i, address := range addresses {
		dials[address] = outcomes[i]
	}
	return dials
}

// mayRedirect reports whether a network namespace has nat rules of its own for what it sends. Those of
// a mesh hand every connection to a sidecar, which takes it whether or not it can pass it on.
func mayRedirect(ctx context.Context, namespace string) (may bool, _ error) {
	err := netns.Do(namespace, func() error {
		// The legacy variant has a table only in a namespace that has used it.
		for _, file := range []string{"ip_tables_names", "ip6_tables_names"} {
			names, err := os.ReadFile("/proc/thread-self/net/" + file)
			if err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			may = may || slices.Contains(strings.Fields(string(names)), "nat")
		}
		chains, err := nfnl.NATChains(ctx, unix.NF_INET_LOCAL_OUT)
		if may = may || len(chains) > 0; errors.Is(err, nfnl.ErrAbsent) {
			return nil
		}
		return err
	})
	return may, err
}
