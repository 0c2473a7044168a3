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

func (r *trial) clusterIP(t *testing.T) {
	r.start(t, func(l lane) []service.Frontend {
		otherPort := l.vip(1)
		otherPort.Port++
		return []service.Frontend{
			l.frontend(service.ClusterIP, l.vip(1), l.A, l.B, l.Remote),
			l.frontend(service.ClusterIP, otherPort, l.B),
			l.frontend(service.ClusterIP, l.vip(17), l.Node),
		}
	})
	r.each(t, func(t *testing.T, l lane) {
		l.Client.ReachesAsItself(t, l.vip(1), l.A, l.B, l.Remote)
		l.Node.Reaches(t, l.vip(1), l.A, l.B, l.Remote)
		l.Outside.ReachesMasqueraded(t, l.vip(1), l.A, l.B, l.Remote)
		other := l.vip(1)
		other.Port++
		l.Client.Reaches(t, other, l.B)
		other.Port++
		l.Client.IsNotServed(t, other)
		l.Client.ReachesAsItself(t, l.vip(17), l.Node)
		l.Node.Reaches(t, l.vip(17), l.Node)
	})
}

func (r *trial) hairpin(t *testing.T) {
	r.start(t, func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.ClusterIP, l.vip(1), l.A, l.B), l.frontend(service.NodePort, l.nodePort(1), l.A)}
	})
	r.each(t, func(t *testing.T, l lane) {
		if source := l.A.Reaches(t, l.vip(1), l.A, l.B)[l.B]; source != l.A.IP(l.family) {
			t.Errorf("the other backend saw %s, want the caller's own address", source)
		}
		l.A.Reaches(t, l.nodePort(1), l.A)
	})
}

// externals returns a frontend of each external kind, at addresses numbered from first.
func (l lane) externals(first byte, change func(*service.Frontend), hosts ...*Host) []service.Frontend {
	all := []service.Frontend{
		l.frontend(service.NodePort, l.nodePort(uint16(first)), hosts...),
		l.frontend(service.LoadBalancer, l.vip(first), hosts...),
		l.frontend(service.ExternalIP, l.vip(first+1), hosts...),
	}
	for i := range all {
		if change != nil {
			change(&all[i])
		}
	}
	return all
}

func (r *trial) external(t *testing.T) {
	build := func(l lane) []service.Frontend {
		// An external IP is often the node's own, whose other ports must go on working.
		own := service.Address{IP: l.Node.IP(l.family), Port: 80, Protocol: l.protocol}
		return append(l.externals(1, nil, l.A, l.Remote), l.frontend(service.ExternalIP, own, l.A, l.Remote))
	}
	r.start(t, build)
	r.each(t, func(t *testing.T, l lane) {
		for _, f := range build(l) {
			l.Outside.ReachesMasqueraded(t, f.Address, l.A, l.Remote)
			l.Client.Reaches(t, f.Address, l.A, l.Remote)
			l.Node.Reaches(t, f.Address, l.A, l.Remote)
		}
		l.Outside.Reaches(t, service.Address{IP: l.Node.IP(l.family), Port: Port, Protocol: l.protocol}, l.Node)
		elsewhere := l.nodePort(1)
		elsewhere.IP = l.Outside.IP(l.family)
		l.Client.IsNotServed(t, elsewhere)
	})
}

func (r *trial) localPolicy(t *testing.T) {
	here := func(l lane) []service.Frontend {
		return l.externals(1, func(f *service.Frontend) { f.LocalPolicy, f.InCluster = true, l.backends(l.A, l.Remote) }, l.A)
	}
	elsewhere := func(l lane) []service.Frontend {
		return l.externals(3, func(f *service.Frontend) { f.LocalPolicy, f.Drop, f.InCluster = true, true, l.backends(l.Remote) })
	}
	r.start(t, func(l lane) []service.Frontend {
		internal := l.frontend(service.ClusterIP, l.vip(5))
		internal.LocalPolicy, internal.Drop = true, true
		return append(append(here(l), internal), elsewhere(l)...)
	})
	r.each(t, func(t *testing.T, l lane) {
		for _, f := range here(l) {
			l.Outside.ReachesAsItself(t, f.Address, l.A)
			l.Client.ReachesAsItself(t, f.Address, l.A, l.Remote)
			l.Node.Reaches(t, f.Address, l.A, l.Remote)
		}
		for _, f := range elsewhere(l) {
			l.Outside.IsIgnored(t, f.Address)
			l.Client.Reaches(t, f.Address, l.Remote)
			l.Node.Reaches(t, f.Address, l.Remote)
		}
		l.Client.IsIgnored(t, l.vip(5))
		l.Node.IsIgnored(t, l.vip(5))
	})
}

func (r *trial) noEndpoints(t *testing.T) {
	with := func(hosts ...*Host) func(lane) []service.Frontend {
		return func(l lane) []service.Frontend {
			return append(l.externals(1, nil, hosts...), l.frontend(service.ClusterIP, l.vip(3), hosts...))
		}
	}
	refused := func(t *testing.T, l lane) {
		for _, f := range with()(l) {
			for _, client := range []*Host{l.Client, l.Node, l.Outside} {
				client.IsRefused(t, f.Address)
			}
		}
	}
	r.start(t, with())
	r.each(t, refused)
	r.update(t, with(r.A))
	r.each(t, func(t *testing.T, l lane) {
		for _, f := range with()(l) {
			l.Client.Reaches(t, f.Address, l.A)
		}
	})
	r.update(t, with())
	r.each(t, refused)
}

func (r *trial) sourceRanges(t *testing.T) {
	allow := func(h *Host) func(lane) []service.Frontend {
		return func(l lane) []service.Frontend {
			f := l.frontend(service.LoadBalancer, l.vip(1), l.A)
			ip := h.IP(l.family)
			f.SourceRanges = []netip.Prefix{netip.PrefixFrom(IP(l.family, RemoteSubnet, 0), ip.BitLen()-8), netip.PrefixFrom(ip, ip.BitLen())}
			return []service.Frontend{f}
		}
	}
	r.start(t, allow(r.Outside))
	r.each(t, func(t *testing.T, l lane) {
		l.Outside.Reaches(t, l.vip(1), l.A)
		l.Remote.Reaches(t, l.vip(1), l.A)
		l.Stranger.IsIgnored(t, l.vip(1))
		l.Client.IsIgnored(t, l.vip(1))
	})
	r.update(t, allow(r.Stranger))
	r.each(t, func(t *testing.T, l lane) {
		l.Stranger.Reaches(t, l.vip(1), l.A)
		l.Outside.IsIgnored(t, l.vip(1))
	})
}

func (r *trial) affinity(t *testing.T) {
	// So many Services expire together that not all can pick the same backend again.
	const brief, firstBrief = 20, 10
	with := func(hosts ...*Host) func(lane) []service.Frontend {
		return func(l lane) []service.Frontend {
			f := l.frontend(service.ClusterIP, l.vip(1), hosts...)
			f.Affinity = time.Hour
			all := []service.Frontend{f}
			for i := range byte(brief) {
				f := l.frontend(service.ClusterIP, l.vip(firstBrief+i), hosts...)
				f.Affinity = time.Second
				all = append(all, f)
			}
			return all
		}
	}
	moved := func(t *testing.T, l lane) (count int) {
		for i := range byte(brief) {
			reply, err := l.Client.Ask(l.vip(firstBrief+i), Patience)
			must(t, err)
			if reply.Server != l.A.Name {
				count++
			}
		}
		return count
	}
	r.start(t, with(r.A))
	r.each(t, func(t *testing.T, l lane) {
		l.Client.Reaches(t, l.vip(1), l.A)
		moved(t, l)
	})
	r.update(t, with(r.A, r.B, r.Remote))
	time.Sleep(2 * time.Second) // the kernel's clock, which no test can wind on
	r.each(t, func(t *testing.T, l lane) {
		l.Client.Reaches(t, l.vip(1), l.A)
		if moved(t, l) == 0 {
			t.Error("no client left its backend after the timeout")
		}
	})
	r.update(t, with(r.B))
	r.each(t, func(t *testing.T, l lane) { l.Client.Reaches(t, l.vip(1), l.B) })
}

func (r *trial) masquerade(t *testing.T) {
	build := func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.ClusterIP, l.vip(1), l.Remote)}
	}
	for _, pods := range []service.PodTraffic{{Interface: "cni0"}, {InterfacePrefix: "cn"}} {
		r.settings.Pods = pods
		r.start(t, build)
		r.each(t, func(t *testing.T, l lane) {
			l.Client.ReachesAsItself(t, l.vip(1), l.Remote)
			l.Outside.ReachesMasqueraded(t, l.vip(1), l.Remote)
		})
	}
	r.settings.Pods = service.PodTraffic{}
	r.start(t, build)
	r.each(t, func(t *testing.T, l lane) { l.Outside.ReachesAsItself(t, l.vip(1), l.Remote) })
	r.settings.MasqueradeAll = true
	r.start(t, build)
	r.each(t, func(t *testing.T, l lane) { l.Client.ReachesMasqueraded(t, l.vip(1), l.Remote) })
}

func (r *trial) nodePortAddresses(t *testing.T) {
	build := func(l lane) []service.Frontend {
		return []service.Frontend{l.frontend(service.NodePort, l.nodePort(1), l.A)}
	}
	at := func(l lane, ip netip.Addr) service.Address {
		return service.Address{IP: ip, Port: l.nodePort(1).Port, Protocol: l.protocol}
	}
	loopback := map[ipfamily.Family]netip.Addr{ipfamily.IPv4: netip.MustParseAddr("127.0.0.1"), ipfamily.IPv6: netip.IPv6Loopback()}
	for _, localhost := range []bool{r.LocalhostNodePorts, false} {
		r.settings.LocalhostNodePorts = localhost
		r.start(t, build)
		r.each(t, func(t *testing.T, l lane) {
			l.Client.Reaches(t, at(l, IP(l.family, PodSubnet, 1)), l.A)
			if localhost && l.family == ipfamily.IPv4 {
				l.Node.Reaches(t, at(l, loopback[l.family]), l.A)
			} else {
				l.Node.IsRefused(t, at(l, loopback[l.family]))
			}
		})
	}
	for _, family := range r.Families {
		ip := IP(family, LinkSubnet, 0)
		r.settings.NodePortAddresses = append(r.settings.NodePortAddresses, netip.PrefixFrom(ip, ip.BitLen()-8))
	}
	r.start(t, build)
	r.each(t, func(t *testing.T, l lane) {
		l.Client.Reaches(t, l.nodePort(1), l.A)
		l.Client.IsRefused(t, at(l, IP(l.family, PodSubnet, 1)))
		l.Client.IsNotServed(t, at(l, l.Outside.IP(l.family)))
	})
}

// invalidPackets has the node forward a segment that conntrack cannot place, as it
// cannot those of a connection whose other direction takes another route.
func (r *trial) invalidPackets(t *testing.T) {
	const synAndFin = 0x03
	segment := []byte{0: Port >> 8, 1: Port & 0xff, 3: 9, 12: 5 << 4, 13: synAndFin, 19: 0}
	for _, liberal := range []bool{true, false} {
		r.settings.TCPBeLiberal = liberal
		r.start(t, func(l lane) []service.Frontend {
			return []service.Frontend{l.frontend(service.ClusterIP, l.vip(1), l.Remote)}
		})
		for _, family := range r.Families {
			open := func(h *Host) (socket *net.IPConn) {
				var err error
				h.Do(func() {
					socket, err = net.ListenIP(fmt.Sprintf("ip%d:6", uint8(family)), &net.IPAddr{IP: h.IP(family).AsSlice()})
				})
				must(t, err)
				t.Cleanup(func() { _ = socket.Close() })
				return socket
			}
			client, wait := open(r.Outside), silence
			passes := liberal || !r.DropsInvalid
			if passes {
				wait = Patience
			}
			_, err := open(r.Remote).WriteTo(segment, client.LocalAddr())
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
