package dataplanetest

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/service"
)

// pair returns a Service with a cluster IP and a NodePort.
func pair(hosts ...*Host) func(lane) []service.Frontend {
	return func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.ClusterIP, l.vip(1), hosts...), l.frontend(service.NodePort, l.nodePort(1), hosts...)}
	}
}

// hold opens a connection to each frontend from each kind of client.
func (r *trial) hold(t *testing.T, frontends []service.Frontend, wanted func(service.Protocol) bool) []net.Conn {
	var conns []net.Conn
	for _, f := range frontends {
		for _, client := range []*Host{r.Client, r.Node, r.Outside} {
			if wanted(f.Protocol) {
				conn, err := client.Dial(f.Address, Patience)
				must(t, err)
				t.Cleanup(func() { _ = conn.Close() })
				conns = append(conns, conn)
			}
		}
	}
	return conns
}

func answeredBy(t *testing.T, server *Host, conns []net.Conn) {
	t.Helper()
	for _, conn := range conns {
		if reply, err := Exchange(conn, Patience); err != nil || reply.Server != server.Name {
			t.Fatalf("%s to %s: got %v, %v; want a reply from %s", conn.LocalAddr(), conn.RemoteAddr(), reply, err, server.Name)
		}
	}
}

func (r *trial) established(t *testing.T) {
	r.start(t, pair(r.A))
	conns := r.hold(t, r.gather(pair()), func(p service.Protocol) bool { return p != service.UDP })
	answeredBy(t, r.A, conns)
	r.update(t, pair(r.B))
	answeredBy(t, r.A, conns)
	r.start(t, pair(r.B))
	answeredBy(t, r.A, conns)
	r.each(t, func(t *testing.T, l lane) { l.Client.Reaches(t, l.vip(1), l.B) })
	r.update(t, pair())
	answeredBy(t, r.A, conns)
}

// Steadily has a host make one request after another while change runs, and
// fails the test if any fails.
func (h *Host) Steadily(t *testing.T, to []service.Address, change func()) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	var client sync.WaitGroup
	defer client.Wait()
	defer stop()
	client.Go(func() {
		// The bound keeps a slow change from using up the source ports.
		for i := 0; i < 5000 && (i == 0 || ctx.Err() == nil); i++ {
			if _, err := h.Ask(to[i%len(to)], Patience); err != nil {
				t.Errorf("request %d, from %s to %s: %v", i, h.Name, to[i%len(to)], err)
				return
			}
			time.Sleep(time.Millisecond)
		}
	})
	change()
}

func addressesOf(frontends []service.Frontend) []service.Address {
	var addresses []service.Address
	for _, f := range frontends {
		addresses = append(addresses, f.Address)
	}
	return addresses
}

func (r *trial) steadyTraffic(t *testing.T) {
	r.start(t, pair(r.A))
	r.Client.Steadily(t, addressesOf(r.gather(pair())), func() {
		for range 2 {
			r.update(t, pair(r.A, r.B, r.Remote))
			r.update(t, pair(r.Remote))
			r.start(t, pair(r.B))
		}
	})
}

func (r *trial) udpFlows(t *testing.T) {
	passes := make(chan ipfamily.Family, 100)
	cleaner := conntrack.NewCleaner(func(family ipfamily.Family, _ int, _ time.Duration) { passes <- family })
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = cleaner.Run(t.Context()) }) // it only ever returns nil
	apply := func(build func(lane) []service.Frontend) {
		r.update(t, build)
		cleaner.Update(r.gather(build), nil)
		for range r.Families {
			select {
			case <-passes:
			case <-time.After(Patience):
				t.Fatal("the conntrack table was not cleaned")
			}
		}
	}

	// With no rules yet, these make flows that no later rule would touch.
	r.start(t, func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.ClusterIP, l.vip(2), l.Remote)}
	})
	isUDP := func(p service.Protocol) bool { return p == service.UDP }
	conns := r.hold(t, r.gather(pair()), isUDP)
	for _, conn := range conns {
		wait := time.Millisecond
		if conn.RemoteAddr().(*net.UDPAddr).Port != 80 {
			wait = Patience // for the node's refusal, which would otherwise fail a later request
		}
		if reply, err := Exchange(conn, wait); err == nil {
			t.Fatalf("%s answered before there were rules", reply.Server)
		}
	}
	apply(pair(r.A))
	answeredBy(t, r.A, conns)

	// An endpoint that serves while it terminates keeps its flows.
	apply(func(l lane) []service.Frontend {
		all := pair(l.B)(l)
		for i := range all {
			if isUDP(l.protocol) {
				all[i].Serving = l.backends(l.A, l.B)
			}
		}
		return all
	})
	answeredBy(t, r.A, conns)
	apply(pair(r.B))
	answeredBy(t, r.B, conns)

	apply(pair())
	for _, conn := range conns {
		if reply, err := Exchange(conn, silence); err == nil {
			t.Errorf("%s to %s: %s still answers, after it left", conn.LocalAddr(), conn.RemoteAddr(), reply.Server)
		}
	}
}

func (r *trial) flushed(t *testing.T) {
	r.start(t, pair(r.A))
	must(t, r.dataplane.Check(t.Context()))
	r.update(t, pair(r.B))
	must(t, r.dataplane.Check(t.Context()))
	r.Flush(t)
	if r.dataplane.Check(t.Context()) == nil {
		t.Error("Check passed after a flush")
	}
	must(t, r.dataplane.Replace(t.Context(), r.gather(pair(r.B))))
	must(t, r.dataplane.Check(t.Context()))
	r.each(t, func(t *testing.T, l lane) {
		l.Client.Reaches(t, l.vip(1), l.B)
		l.Outside.Reaches(t, l.nodePort(1), l.B)
	})
}

func (r *trial) removal(t *testing.T) {
	other := func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.ClusterIP, l.vip(2), l.B)}
	}
	r.start(t, pair(r.A))
	must(t, r.dataplane.Update(t.Context(), r.gather(other), addressesOf(r.gather(pair()))))
	must(t, r.Open(service.Settings{}).RemoveStock(t.Context()))
	r.lists(t, r.gather(other))
	r.each(t, func(t *testing.T, l lane) {
		l.Client.Reaches(t, l.vip(2), l.B)
		l.Client.IsNotServed(t, l.vip(1))
		l.Outside.IsRefused(t, l.nodePort(1))
	})
	for range 2 {
		must(t, r.Open(service.Settings{}).Cleanup(t.Context()))
	}
	r.lists(t, nil)
	r.each(t, func(t *testing.T, l lane) { l.Client.IsNotServed(t, l.vip(2)) })
}
