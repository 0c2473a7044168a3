package dataplanetest

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

func (s *scenario) clusterIP(t *testing.T) {
	s.start(t, func(k trafficKind) []service.Frontend {
		otherPort := k.vip(1)
		otherPort.Port++
		return []service.Frontend{
			k.frontend(service.ClusterIP, k.vip(1), k.A, k.B, k.Remote),
			k.frontend(service.ClusterIP, otherPort, k.B),
			k.frontend(service.ClusterIP, k.vip(17), k.Node),
		}
	})
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.ReachesAsItself(t, k.vip(1), k.A, k.B, k.Remote)
		k.Node.Reaches(t, k.vip(1), k.A, k.B, k.Remote)
		k.Outside.ReachesMasqueraded(t, k.vip(1), k.A, k.B, k.Remote)
		other := k.vip(1)
		other.Port++
		k.Client.Reaches(t, other, k.B)
		other.Port++
		k.Client.IsNotServed(t, other)
		k.Client.ReachesAsItself(t, k.vip(17), k.Node)
		k.Node.Reaches(t, k.vip(17), k.Node)
	})
}

func (s *scenario) hairpin(t *testing.T) {
	s.start(t, func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.ClusterIP, k.vip(1), k.A, k.B), k.frontend(service.NodePort, k.nodePort(1), k.A)}
	})
	s.each(t, func(t *testing.T, k trafficKind) {
		if source := k.A.Reaches(t, k.vip(1), k.A, k.B)[k.B]; source != k.A.IP(k.family) {
			t.Errorf("the other backend saw %s, want the caller's own address", source)
		}
		k.A.Reaches(t, k.nodePort(1), k.A)
	})
}

// externals returns a frontend of each external kind, at addresses numbered from first.
func (k trafficKind) externals(first byte, change func(*service.Frontend), hosts ...*Host) []service.Frontend {
	all := []service.Frontend{
		k.frontend(service.NodePort, k.nodePort(uint16(first)), hosts...),
		k.frontend(service.LoadBalancer, k.vip(first), hosts...),
		k.frontend(service.ExternalIP, k.vip(first+1), hosts...),
	}
	for i := range all {
		if change != nil {
			change(&all[i])
		}
	}
	return all
}

func (s *scenario) external(t *testing.T) {
	build := func(k trafficKind) []service.Frontend {
		// An external IP is often the node's own, whose other ports must go on working.
		own := service.Address{IP: k.Node.IP(k.family), Port: 80, Protocol: k.protocol}
		return append(k.externals(1, nil, k.A, k.Remote), k.frontend(service.ExternalIP, own, k.A, k.Remote))
	}
	s.start(t, build)
	s.each(t, func(t *testing.T, k trafficKind) {
		for _, f := range build(k) {
			k.Outside.ReachesMasqueraded(t, f.Address, k.A, k.Remote)
			k.Client.Reaches(t, f.Address, k.A, k.Remote)
			k.Node.Reaches(t, f.Address, k.A, k.Remote)
		}
		k.Outside.Reaches(t, service.Address{IP: k.Node.IP(k.family), Port: Port, Protocol: k.protocol}, k.Node)
		elsewhere := k.nodePort(1)
		elsewhere.IP = k.Outside.IP(k.family)
		k.Client.IsNotServed(t, elsewhere)
	})
}

func (s *scenario) localPolicy(t *testing.T) {
	here := func(k trafficKind) []service.Frontend {
		return k.externals(1, func(f *service.Frontend) { f.LocalPolicy, f.InCluster = true, k.backends(k.A, k.Remote) }, k.A)
	}
	elsewhere := func(k trafficKind) []service.Frontend {
		return k.externals(3, func(f *service.Frontend) { f.LocalPolicy, f.Drop, f.InCluster = true, true, k.backends(k.Remote) })
	}
	s.start(t, func(k trafficKind) []service.Frontend {
		internal := k.frontend(service.ClusterIP, k.vip(5))
		internal.LocalPolicy, internal.Drop = true, true
		return append(append(here(k), internal), elsewhere(k)...)
	})
	s.each(t, func(t *testing.T, k trafficKind) {
		for _, f := range here(k) {
			k.Outside.ReachesAsItself(t, f.Address, k.A)
			k.Client.ReachesAsItself(t, f.Address, k.A, k.Remote)
			k.Node.Reaches(t, f.Address, k.A, k.Remote)
		}
		for _, f := range elsewhere(k) {
			k.Outside.IsIgnored(t, f.Address)
			k.Client.Reaches(t, f.Address, k.Remote)
			k.Node.Reaches(t, f.Address, k.Remote)
		}
		k.Client.IsIgnored(t, k.vip(5))
		k.Node.IsIgnored(t, k.vip(5))
	})
}

func (s *scenario) noEndpoints(t *testing.T) {
	with := func(hosts ...*Host) func(trafficKind) []service.Frontend {
		return func(k trafficKind) []service.Frontend {
			return append(k.externals(1, nil, hosts...), k.frontend(service.ClusterIP, k.vip(3), hosts...))
		}
	}
	refused := func(t *testing.T, k trafficKind) {
		for _, f := range with()(k) {
			for _, client := range []*Host{k.Client, k.Node, k.Outside} {
				client.IsRefused(t, f.Address)
			}
		}
	}
	s.start(t, with())
	s.each(t, refused)
	s.update(t, with(s.A))
	s.each(t, func(t *testing.T, k trafficKind) {
		for _, f := range with()(k) {
			k.Client.Reaches(t, f.Address, k.A)
		}
	})
	s.update(t, with())
	s.each(t, refused)
}

func (s *scenario) sourceRanges(t *testing.T) {
	allow := func(h *Host) func(trafficKind) []service.Frontend {
		return func(k trafficKind) []service.Frontend {
			f := k.frontend(service.LoadBalancer, k.vip(1), k.A)
			ip := h.IP(k.family)
			f.SourceRanges = []netip.Prefix{netip.PrefixFrom(IP(k.family, RemoteSubnet, 0), ip.BitLen()-8), netip.PrefixFrom(ip, ip.BitLen())}
			return []service.Frontend{f}
		}
	}
	s.start(t, allow(s.Outside))
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Outside.Reaches(t, k.vip(1), k.A)
		k.Remote.Reaches(t, k.vip(1), k.A)
		k.Outside2.IsIgnored(t, k.vip(1))
		k.Client.IsIgnored(t, k.vip(1))
	})
	s.update(t, allow(s.Outside2))
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Outside2.Reaches(t, k.vip(1), k.A)
		k.Outside.IsIgnored(t, k.vip(1))
	})
}

func (s *scenario) affinity(t *testing.T) {
	// So many Services expire together that not all can pick the same backend again.
	const brief, firstBrief = 20, 10
	with := func(hosts ...*Host) func(trafficKind) []service.Frontend {
		return func(k trafficKind) []service.Frontend {
			f := k.frontend(service.ClusterIP, k.vip(1), hosts...)
			f.Affinity = time.Hour
			all := []service.Frontend{f}
			for i := range byte(brief) {
				f := k.frontend(service.ClusterIP, k.vip(firstBrief+i), hosts...)
				f.Affinity = time.Second
				all = append(all, f)
			}
			return all
		}
	}
	moved := func(t *testing.T, k trafficKind) (count int) {
		for i := range byte(brief) {
			reply, err := k.Client.Request(k.vip(firstBrief+i), Timeout)
			must(t, err)
			if reply.Server != k.A.Name {
				count++
			}
		}
		return count
	}
	s.start(t, with(s.A))
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.Reaches(t, k.vip(1), k.A)
		moved(t, k)
	})
	s.update(t, with(s.A, s.B, s.Remote))
	time.Sleep(2 * time.Second) // affinity expires by the kernel's clock, which a test cannot fake
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.Reaches(t, k.vip(1), k.A)
		if moved(t, k) == 0 {
			t.Error("no client left its backend after the timeout")
		}
	})
	s.update(t, with(s.B))
	s.each(t, func(t *testing.T, k trafficKind) { k.Client.Reaches(t, k.vip(1), k.B) })
}

func (s *scenario) masquerade(t *testing.T) {
	build := func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.ClusterIP, k.vip(1), k.Remote)}
	}
	for _, pods := range []service.PodTraffic{{Interface: "cni0"}, {InterfacePrefix: "cn"}} {
		s.settings.Pods = pods
		s.start(t, build)
		s.each(t, func(t *testing.T, k trafficKind) {
			k.Client.ReachesAsItself(t, k.vip(1), k.Remote)
			k.Outside.ReachesMasqueraded(t, k.vip(1), k.Remote)
		})
	}
	s.settings.Pods = service.PodTraffic{}
	s.start(t, build)
	s.each(t, func(t *testing.T, k trafficKind) { k.Outside.ReachesAsItself(t, k.vip(1), k.Remote) })
	s.settings.MasqueradeAll = true
	s.start(t, build)
	s.each(t, func(t *testing.T, k trafficKind) { k.Client.ReachesMasqueraded(t, k.vip(1), k.Remote) })
}

func (s *scenario) nodePortAddresses(t *testing.T) {
	build := func(k trafficKind) []service.Frontend {
		return []service.Frontend{k.frontend(service.NodePort, k.nodePort(1), k.A)}
	}
	at := func(k trafficKind, ip netip.Addr) service.Address {
		return service.Address{IP: ip, Port: k.nodePort(1).Port, Protocol: k.protocol}
	}
	loopback := map[ipfamily.Family]netip.Addr{ipfamily.IPv4: netip.MustParseAddr("127.0.0.1"), ipfamily.IPv6: netip.IPv6Loopback()}
	for _, localhost := range []bool{s.LocalhostNodePorts, false} {
		s.settings.LocalhostNodePorts = localhost
		s.start(t, build)
		s.each(t, func(t *testing.T, k trafficKind) {
			k.Client.Reaches(t, at(k, IP(k.family, PodSubnet, 1)), k.A)
			if localhost && k.family == ipfamily.IPv4 {
				k.Node.Reaches(t, at(k, loopback[k.family]), k.A)
			} else {
				k.Node.IsRefused(t, at(k, loopback[k.family]))
			}
		})
	}
	for _, family := range s.Families {
		ip := IP(family, LinkSubnet, 0)
		s.settings.NodePortAddresses = append(s.settings.NodePortAddresses, netip.PrefixFrom(ip, ip.BitLen()-8))
	}
	s.start(t, build)
	s.each(t, func(t *testing.T, k trafficKind) {
		k.Client.Reaches(t, k.nodePort(1), k.A)
		k.Client.IsRefused(t, at(k, IP(k.family, PodSubnet, 1)))
		k.Client.IsNotServed(t, at(k, k.Outside.IP(k.family)))
	})
}

// invalidPackets has the node forward a segment that conntrack cannot place, as it
// cannot those of a connection whose other direction takes another route.
func (s *scenario) invalidPackets(t *testing.T) {
	const synAndFin = 0x03
	segment := []byte{0: Port >> 8, 1: Port & 0xff, 3: 9, 12: 5 << 4, 13: synAndFin, 19: 0}
	for _, liberal := range []bool{true, false} {
		s.settings.TCPBeLiberal = liberal
		s.start(t, func(k trafficKind) []service.Frontend {
			return []service.Frontend{k.frontend(service.ClusterIP, k.vip(1), k.Remote)}
		})
		for _, family := range s.Families {
			open := func(h *Host) (socket *net.IPConn) {
				var err error
				h.Do(func() {
					socket, err = net.ListenIP(fmt.Sprintf("ip%d:6", uint8(family)), &net.IPAddr{IP: h.IP(family).AsSlice()})
				})
				must(t, err)
				t.Cleanup(func() { _ = socket.Close() })
				return socket
			}
			client, wait := open(s.Outside), silenceTimeout
			passes := liberal || !s.DropsInvalid
			if passes {
				wait = Timeout
			}
			_, err := open(s.Remote).WriteTo(segment, client.LocalAddr())
			must(t, err)
			must(t, client.SetReadDeadline(time.Now().Add(wait)))
			arrived := false
			for buffer := make([]byte, 1500); err == nil && !arrived; {
				var n int
				n, _, err = client.ReadFrom(buffer)
				arrived = bytes.Equal(buffer[:n], segment)
			}
			if arrived != passes {
				t.Errorf("%s with TCPBeLiberal %t: the invalid segment arrived: %t", family, liberal, arrived)
			}
		}
	}
}
