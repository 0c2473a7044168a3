package health

import (
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"keelson/internal/writes"
	"keelson/network/proxy/service"
)

// NodePorts serves each healthCheckNodePort, which tells a load balancer whether
// this node has endpoints of one Service. Its methods are called one at a time.
type NodePorts struct {
	status   *Status
	settings atomic.Pointer[service.Settings]
	ports    map[service.Address]*nodePort
}

type nodePort struct {
	frontend atomic.Pointer[service.Frontend]
	server   *http.Server // nil while the port cannot be opened
	listener net.Listener
}

// WriteKind is the kind under which a failure to open a port is reported. The write's object is "namespace/name
// family".
const WriteKind = "health check port"

func (p *nodePort) write() writes.Write {
	f := p.frontend.Load()
	return writes.Write{Target: writes.Kernel, Kind: WriteKind, Object: f.Service + " " + f.Family().String()}
}

// A Check holds what one port's reply depends on, for the proxy's checkpoint.
type Check struct {
	Address        netip.AddrPort `json:"address"`
	Service        string         `json:"service"`
	LocalEndpoints uint16         `json:"localEndpoints"`
}

// Restore serves exactly these checks of an earlier run, on the node's addresses within some prefixes.
func (n *NodePorts) Restore(ctx context.Context, addresses []netip.Prefix, checks []Check) {
	var all []service.Frontend
	for _, c := range checks {
		all = append(all, service.Frontend{
			Address: service.AddressOf(c.Address, service.TCP),
			Kind:    service.HealthCheck, Service: c.Service, Backends: make([]service.Backend, c.LocalEndpoints),
		})
	}
	n.Replace(ctx, service.Settings{NodePortAddresses: addresses}, all)
}

// Checks returns the Check of each port, sorted by address.
func (n *NodePorts) Checks() (all []Check) {
	for _, address := range slices.SortedFunc(maps.Keys(n.ports), service.Address.Compare) {
		f := n.ports[address].frontend.Load()
		all = append(all, Check{netip.AddrPortFrom(f.IP, f.Port), f.Service, uint16(len(f.Backends))})
	}
	return all
}

type serviceReport struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints      int  `json:"localEndpoints"`
	ServiceProxyHealthy bool `json:"serviceProxyHealthy"`
}

// NewNodePorts returns a set with no port open.
func NewNodePorts(status *Status) *NodePorts {
	return &NodePorts{status: status, ports: map[service.Address]*nodePort{}}
}

// Replace serves exactly the health checks among these frontends.
func (n *NodePorts) Replace(ctx context.Context, settings service.Settings, all []service.Frontend) {
	n.settings.Store(&settings)
	gone := maps.Clone(n.ports)
	for _, f := range all {
		delete(gone, f.Address)
	}
	n.Update(ctx, all, slices.Collect(maps.Keys(gone)))
}

// Update applies one change, after a first Replace.
func (n *NodePorts) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) {
	for _, address := range removed {
		n.remove(ctx, address)
	}
	for _, f := range changed {
		if f.Kind != service.HealthCheck {
			n.remove(ctx, f.Address)
			continue
		}
		if n.ports[f.Address] == nil {
			n.ports[f.Address] = &nodePort{}
		}
		n.ports[f.Address].frontend.Store(new(f))
		n.open(ctx, f.Address)
	}
}

// Retry opens the ports that could not be opened before.
func (n *NodePorts) Retry(ctx context.Context) {
	for address := range n.ports {
		n.open(ctx, address)
	}
}

// Close closes all ports.
func (n *NodePorts) Close() {
	for address := range n.ports {
		n.close(address)
	}
}

func (n *NodePorts) remove(ctx context.Context, address service.Address) {
	if p := n.ports[address]; p != nil {
		writes.Report(ctx, p.write(), nil)
		n.close(address)
	}
}

func (n *NodePorts) close(address service.Address) {
	if p := n.ports[address]; p != nil && p.server != nil {
		_ = p.server.Close()
		_ = p.listener.Close() // in case Serve has not begun
	}
	delete(n.ports, address)
}

func (n *NodePorts) open(ctx context.Context, address service.Address) {
	p := n.ports[address]
	if p.server != nil {
		return
	}
	listener, err := net.Listen(fmt.Sprint("tcp", uint8(address.Family())), netip.AddrPortFrom(address.IP, address.Port).String())
	if writes.Report(ctx, p.write(), err); err != nil {
		return
	}
	server := &http.Server{
		ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { n.answer(w, p.frontend.Load()) }),
	}
	p.server, p.listener = server, listener
	go func() { _ = server.Serve(nodePortListener{listener, &n.settings}) }() // until close
}

func (n *NodePorts) answer(w http.ResponseWriter, f *service.Frontend) {
	r := serviceReport{LocalEndpoints: len(f.Backends), ServiceProxyHealthy: n.status.report().Healthy}
	r.Service.Namespace, r.Service.Name, _ = strings.Cut(f.Service, "/")
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(r.LocalEndpoints))
	reply(w, r.LocalEndpoints > 0 && r.ServiceProxyHealthy, r)
}

// A nodePortListener closes connections to local addresses that serve no NodePorts. Unlike one listener for each
// address, it needs no update when the node's addresses change.
type nodePortListener struct {
	net.Listener
	settings *atomic.Pointer[service.Settings]
}

func (l nodePortListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		ip := conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap().WithZone("")
		if l.settings.Load().ServesNodePorts(ip) {
			return conn, nil
		}
		_ = conn.Close()
	}
}
