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

// clusterIPAndNodePort returns a Service with a cluster IP and a NodePort.
func clusterIPAndNodePort(hosts ...*Host) func(trafficKind) []service.Frontend {
	return func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.ClusterIP, k.vip(1), hosts...), k.frontend(service.NodePort, k.nodePort(1), hosts...)}
	}
}

// dialAll opens a connection to each frontend from each kind of client.
func (s *scenario) dialAll(t *testing.T, frontends []service.Frontend, wanted func(service.Protocol) bool) []net.Conn {
	var conns []net.Conn
	for _, f := range frontends {
		for _, client := range []*Host{s.Client, s.Node, s.Outside} {
			if wanted(f.Protocol) {
				conn, err := client.Dial(f.Address, Timeout)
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
		if reply, err := Exchange(conn, Timeout); err != nil || reply.Server != server.Name {
			t.Fatalf("%s to %s: got %v, %v; want a reply from %s", conn.LocalAddr(), conn.RemoteAddr(), reply, err, server.Name)
		}
	}
}

func (s *scenario) established(t *testing.T) {
	s.start(t, clusterIPAndNodePort(s.A))
	conns := s.dialAll(t, s.buildAll(clusterIPAndNodePort()), func(p service.Protocol) bool { return p != service.UDP })
	answeredBy(t, s.A, conns)
	s.update(t, clusterIPAndNodePort(s.B))
	answeredBy(t, s.A, conns)
	s.start(t, clusterIPAndNodePort(s.B))
	answeredBy(t, s.A, conns)
	s.each(t, func(t *testing.T, k trafficKind) { k.Client.Reaches(t, k.vip(1), k.B) })
	s.update(t, clusterIPAndNodePort())
	answeredBy(t, s.A, conns)
}

// ReachesDuring has a host make one request after another while change runs, and
// fails the test if any fails.
func (h *Host) ReachesDuring(t *testing.T, to []service.Address, change func()) {
	t.Helper()
	ctx, stop := context.WithCancel(t.Context())
	var client sync.WaitGroup
	defer client.Wait()
	defer stop()
	client.Go(func() {
		// The bound keeps a slow change from using up the source ports.
		for i := 0; i < 5000 && (i == 0 || ctx.Err() == nil); i++ {
			if _, err := h.Request(to[i%len(to)], Timeout); err != nil {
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

func (s *scenario) steadyTraffic(t *testing.T) {
	s.start(t, clusterIPAndNodePort(s.A))
	s.Client.ReachesDuring(t, addressesOf(s.buildAll(clusterIPAndNodePort())), func() {
		for range 2 {
			s.update(t, clusterIPAndNodePort(s.A, s.B, s.Remote))
			s.update(t, clusterIPAndNodePort(s.Remote))
			s.start(t, clusterIPAndNodePort(s.B))
		}
	})
}

func (s *scenario) udpFlows(t *testing.T) {
	passes := make(chan ipfamily.Family, 100)
	cleaner := conntrack.NewCleaner(func(family ipfamily.Family, _ int, _ time.Duration) { passes <- family })
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() { _ = cleaner.Run(t.Context()) }) // it only ever returns nil
	apply := func(build func(trafficKind) []service.Frontend) {
		s.update(t, build)
		cleaner.Update(s.buildAll(build), nil)
		for range s.Families {
			select {
			case <-passes:
			case <-time.After(Timeout):
				t.Fatal("the conntrack table was not cleaned")
			}
		}
	}

	// With no rules yet, these make flows that no later rule would touch.
	s.start(t, func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.ClusterIP, k.vip(2), k.Remote)}
	})
	isUDP := func(p service.Protocol) bool { return p == service.UDP }
	conns := s.dialAll(t, s.buildAll(clusterIPAndNodePort()), isUDP)
	for _, conn := range conns {
		wait := time.Millisecond
		if conn.RemoteAddr().(*net.UDPAddr).Port != 80 {
			wait = Timeout // for the node's refusal, which would otherwise fail a later request
		}
		if reply, err := Exchange(conn, wait); err == nil {
			t.Fatalf("%s answered before there were rules", reply.Server)
		}
	}
	apply(clusterIPAndNodePort(s.A))
	answeredBy(t, s.A, conns)

	// An endpoint that serves while it terminates keeps its flows.
	apply(func(k trafficKind) []service.Frontend {
		all := clusterIPAndNodePort(k.B)(k)
		for i := range all {
			if isUDP(k.protocol) {
				all[i].Serving = k.backends(k.A, k.B)
			}
		}
		return all
	})
	answeredBy(t, s.A, conns)
	apply(clusterIPAndNodePort(s.B))
	answeredBy(t, s.B, conns)

	apply(clusterIPAndNodePort())
	for _, conn := range conns {
		if reply, err := Exchange(conn, silenceTimeout); err == nil {
			t.Errorf("%s to %s: %s still answers, after it left", conn.LocalAddr(), conn.RemoteAddr(), reply.Server)
		}
	}
}

func (s *scenario) flushed(t *testing.T) {
	s.start(t, clusterIPAndNodePort(s.A))
	must(t, s.dataplane.Check(t.Context()))
	s.update(t, clusterIPAndNodePort(s.B))
	must(t, s.dataplane.Check(t.Context()))
	s.Flush(t)
	if s.dataplane.Check(t.Context()) == nil {
		t.Error("Check passed after a flush")
	}
	must(t, s.dataplane.Replace(t.Context(), s.buildAll(clusterIPAndNodePort(s.B))))
	must(t, s.dataplane.Check(t.Context()))
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.Reaches(t, k.vip(1), k.B)
		k.Outside.Reaches(t, k.nodePort(1), k.B)
	})
}

func (s *scenario) removal(t *testing.T) {
	other := func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.ClusterIP, k.vip(2), k.B)}
	}
	s.start(t, clusterIPAndNodePort(s.A))
	must(t, s.dataplane.Update(t.Context(), s.buildAll(other), addressesOf(s.buildAll(clusterIPAndNodePort()))))
	must(t, s.Open(service.Settings{}).RemoveStock(t.Context()))
	s.checkList(t, s.buildAll(other))
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.Reaches(t, k.vip(2), k.B)
		k.Client.IsNotServed(t, k.vip(1))
		k.Outside.IsRefused(t, k.nodePort(1))
	})
	for range 2 {
		must(t, s.Open(service.Settings{}).Cleanup(t.Context()))
	}
	s.checkList(t, nil)
	s.each(t, func(t *testing.T, k trafficKind) { k.Client.IsNotServed(t, k.vip(2)) })
}
