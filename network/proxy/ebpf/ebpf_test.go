package ebpf

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

func suite(t *testing.T, options Options) dataplanetest.Suite {
	return dataplanetest.Suite{
		Open:  func(s service.Settings) service.Dataplane { return onOneMachine{New(s, options), t} },
		Flush: func(t *testing.T) { dataplanetest.Run(t, "", "nft", "flush", "ruleset") },
		Dump: func(t *testing.T) string {
			inMaps, err := options.pins().list()
			must(t, err)
			lines := []string{fmt.Sprintln("backends:", countBackends(t, options))}
			for _, l := range service.Normalize(inMaps) {
				lines = append(lines, fmt.Sprintln(l.Address, l.Backends))
			}
			slices.Sort(lines)
			return strings.Join(lines, "")
		},
	}
}

func pinned(t *testing.T, options Options, name string) *ebpf.Map {
	m, err := options.pins().open(name)
	must(t, err)
	t.Cleanup(func() { _ = m.Close() })
	return m
}

func countBackends(t *testing.T, options Options) (n int) {
	must(t, forEach(pinned(t, options, "backends"), func(hooksSlot, hooksEndpoint) { n++ }))
	return n
}

func TestBehaviour(t *testing.T) {
	if options, ok := inNode(t); ok {
		suite(t, options).Behaviour(t)
	}
}

func TestUpdatesEqualReplace(t *testing.T) {
	if options, ok := inNode(t); ok {
		suite(t, options).Property(t)
	}
}

// A hookTest removes the nftables table, so that only the hook can serve a connection.
type hookTest struct {
	*dataplanetest.Network
	options   Options
	dataplane *Dataplane
}

func vip(family ipfamily.Family, number byte) service.Address {
	return service.Address{IP: dataplanetest.IP(family, dataplanetest.ServiceSubnet, number), Port: 80, Protocol: service.TCP}
}

func (r *hookTest) frontends(number byte, hosts ...*dataplanetest.Host) (all []service.Frontend) {
	for _, family := range r.Families {
		f := service.Frontend{Address: vip(family, number), Service: "shop/web"}
		for _, h := range hosts {
			f.Backends = append(f.Backends, h.Backend(family))
		}
		all = append(all, f)
	}
	return all
}

func (r *hookTest) start(t *testing.T, all []service.Frontend) {
	t.Helper()
	r.dataplane = New(dataplanetest.Settings(), r.options)
	must(t, r.dataplane.Replace(t.Context(), all))
	must(t, nftables.New(service.Settings{}).Cleanup(t.Context()))
}

func (r *hookTest) serves(t *testing.T, client *dataplanetest.Host, servers ...*dataplanetest.Host) {
	t.Helper()
	for _, family := range r.Families {
		if len(servers) == 0 {
			client.IsNotServed(t, vip(family, 1))
		} else {
			client.ReachesAsItself(t, vip(family, 1), servers...)
		}
	}
}

func TestHookAlone(t *testing.T) {
	options, ok := inNode(t)
	if !ok {
		return
	}
	network := dataplanetest.NewNetwork(t)
	for _, scenario := range []struct {
		name string
		run  func(*hookTest, *testing.T)
	}{
		{"serves pods and the node", (*hookTest).spreads},
		{"shows the Service as the peer", (*hookTest).peerName},
		{"leaves alone what it cannot serve correctly", (*hookTest).skipsUnsupported},
		{"can be kept to the host namespace", (*hookTest).hostOnly},
		{"serves while no process holds it", (*hookTest).pinned},
		{"fails no connection during changes", (*hookTest).atomic},
		{"takes over from other versions and crashes", (*hookTest).upgrade},
		{"fails Check when detached", (*hookTest).detached},
		{"leaves to nftables what does not fit", (*hookTest).overflow},
		{"skips an exempt pod", (*hookTest).exempt},
	} {
		t.Run(scenario.name, func(t *testing.T) {
			r := &hookTest{Network: network, options: options}
			scenario.run(r, t)
			must(t, New(service.Settings{}, options).Cleanup(t.Context()))
			r.serves(t, r.Client)
		})
	}
}

func (r *hookTest) spreads(t *testing.T) {
	r.start(t, r.frontends(1, r.A, r.B, r.Remote))
	for _, client := range []*dataplanetest.Host{r.Client, r.A, r.Node} {
		r.serves(t, client, r.A, r.B, r.Remote)
	}
}

func (r *hookTest) peerName(t *testing.T) {
	r.start(t, r.frontends(1, r.A))
	peer := func(fd int) string {
		name, err := unix.Getpeername(fd)
		must(t, err)
		if v6, ok := name.(*unix.SockaddrInet6); ok {
			return netip.AddrPortFrom(netip.AddrFrom16(v6.Addr), uint16(v6.Port)).String()
		}
		v4 := name.(*unix.SockaddrInet4)
		return netip.AddrPortFrom(netip.AddrFrom4(v4.Addr), uint16(v4.Port)).String()
	}
	v4, v6 := vip(ipfamily.IPv4, 1).IP, vip(ipfamily.IPv6, 1).IP
	direct := map[netip.Addr]netip.Addr{v4: r.B.IP(ipfamily.IPv4)}
	if len(r.Families) > 1 {
		direct[v6], direct[netip.AddrFrom16(v4.As16())] = r.B.IP(ipfamily.IPv6), netip.AddrFrom16(r.B.IP(ipfamily.IPv4).As16())
	}
	for frontend, pod := range direct {
		domain := map[bool]int{true: unix.AF_INET, false: unix.AF_INET6}[frontend.Is4()]
		fd, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		// The socket is used again, and must not remember the Service.
		for _, to := range []netip.AddrPort{netip.AddrPortFrom(frontend, 80), netip.AddrPortFrom(pod, dataplanetest.Port)} {
			var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
			if frontend.Is4() {
				address = &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
			}
			must(t, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 20}))
			for err = unix.Connect(fd, address); errors.Is(err, unix.EINTR); {
				err = unix.Connect(fd, address)
			}
			must(t, err)
			if got := peer(fd); got != to.String() {
				t.Errorf("the peer of a connection to %s is %s", to, got)
			}
			disconnect(t, fd)
		}
		must(t, unix.Close(fd))
	}
}

func disconnect(t *testing.T, fd int) {
	var nowhere unix.RawSockaddr
	if _, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere)); errno != 0 {
		t.Fatal(errno)
	}
}

func (r *hookTest) skipsUnsupported(t *testing.T) {
	for _, change := range []func(*service.Frontend){
		func(f *service.Frontend) { f.Kind = service.ExternalIP },
		func(f *service.Frontend) { f.Kind = service.LoadBalancer },
		func(f *service.Frontend) { f.Affinity = time.Hour },
		func(f *service.Frontend) { f.Backends = nil },
	} {
		r.start(t, r.frontends(1, r.A))
		all := r.frontends(1, r.A)
		for i := range all {
			change(&all[i])
		}
		must(t, r.dataplane.apply(all, nil))
		r.serves(t, r.Client)
	}
	r.start(t, r.frontends(1, r.A))
	for _, family := range r.Families {
		udp := vip(family, 1)
		udp.Protocol = service.UDP
		r.Client.IsNotServed(t, udp)
		must(t, r.dataplane.apply(nil, []service.Address{udp}))
	}
	r.serves(t, r.Client, r.A)
}

func (r *hookTest) hostOnly(t *testing.T) {
	for _, only := range []bool{false, true, false} {
		r.options.HostNamespaceOnly = only
		r.start(t, r.frontends(1, r.A))
		r.serves(t, r.Node, r.A)
		if only {
			r.serves(t, r.Client)
		} else {
			r.serves(t, r.Client, r.A)
		}
	}
}

func (r *hookTest) exempt(t *testing.T) {
	r.options.Exemptions = &Exemptions{}
	pod := namespaceWith(t, r.B.IP(ipfamily.IPv4))
	if err := Exempt(r.options, pod); Installed(r.options) || err != nil {
		t.Errorf("without hooks, Exempt installed them or says %v", err)
	}
	r.start(t, r.frontends(1, r.A))
	r.serves(t, r.B)
	r.serves(t, r.Client, r.A)

	// From here on only the pinned map remembers.
	r.options.Exemptions = nil
	must(t, r.dataplane.RemoveHooks())
	r.start(t, r.frontends(1, r.A))
	r.serves(t, r.B, r.A)
	must(t, Exempt(r.options, pod))
	r.start(t, r.frontends(1, r.A))
	r.serves(t, r.B)
	r.serves(t, r.Client, r.A)
}

func (r *hookTest) pinned(t *testing.T) {
	r.start(t, r.frontends(1, r.A))
	r.dataplane.closeMaps()
	r.dataplane = nil
	runtime.GC()
	open, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	for _, fd := range open {
		if target, _ := os.Readlink("/proc/self/fd/" + fd.Name()); strings.Contains(target, "bpf_link") || strings.Contains(target, "bpf-prog") {
			t.Errorf("the process still holds %s", target)
		}
	}
	r.serves(t, r.Client, r.A)
}

func (r *hookTest) atomic(t *testing.T) {
	// With nftables there, since a connection that crosses a change is left to it.
	r.dataplane = New(dataplanetest.Settings(), r.options)
	must(t, r.dataplane.Replace(t.Context(), r.frontends(1, r.A)))
	r.Client.ReachesDuring(t, []service.Address{vip(ipfamily.IPv4, 1)}, func() {
		for range 500 {
			must(t, r.dataplane.apply(r.frontends(1, r.A, r.B, r.Remote), nil))
			must(t, r.dataplane.apply(r.frontends(1, r.B), nil))
		}
	})
	if got := countBackends(t, r.options); got != len(r.Families) {
		t.Errorf("%d backends are in the map, want %d", got, len(r.Families))
	}
}

func (r *hookTest) upgrade(t *testing.T) {
	r.start(t, r.frontends(1, r.A))
	pins := r.options.pins()
	must(t, os.Rename(pins.path(mapsFolder), pins.path("maps-v0")))
	r.serves(t, r.Client, r.A)
	r.start(t, slices.Concat(r.frontends(1, r.B), r.frontends(2, r.B)))
	r.serves(t, r.Client, r.B)
	if _, err := os.Stat(pins.path("maps-v0")); err == nil {
		t.Error("the other version's maps are still pinned")
	}

	must(t, pinned(t, r.options, "backends").Put(&hooksSlot{List: 999}, &hooksEndpoint{}))
	r.start(t, r.frontends(1, r.Remote))
	r.serves(t, r.Client, r.Remote)
	r.Client.IsNotServed(t, vip(ipfamily.IPv4, 2))
	if got := countBackends(t, r.options); got != len(r.Families) {
		t.Errorf("%d backends are in the map, want %d", got, len(r.Families))
	}
}

func (r *hookTest) detached(t *testing.T) {
	pins := r.options.pins()
	for _, damage := range []func() error{
		func() error { return withLink(pins.path(linksFolder, "connect4"), link.Link.Detach) },
		func() error { return os.RemoveAll(pins.path(mapsFolder)) },
		pins.remove,
		func() error { return r.dataplane.maps.deleteBackends([]hooksSlot{{List: 1}, {List: 2}}) },
	} {
		r.dataplane = New(dataplanetest.Settings(), r.options)
		must(t, pins.remove())
		must(t, r.dataplane.Replace(t.Context(), r.frontends(1, r.A)))
		must(t, r.dataplane.Check(t.Context()))
		must(t, damage())
		if r.dataplane.Check(t.Context()) == nil {
			t.Error("Check passed")
		}
		r.start(t, r.frontends(1, r.B))
		r.serves(t, r.Client, r.B)
	}
}

func (r *hookTest) overflow(t *testing.T) {
	r.start(t, r.frontends(1, r.A))
	small, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Hash, KeySize: 16, ValueSize: 20, MaxEntries: 1})
	must(t, err)
	must(t, r.dataplane.maps.backends.Close())
	r.dataplane.maps.backends = small
	must(t, r.dataplane.apply(r.frontends(1, r.B, r.Remote), nil))
	if inMaps, err := r.options.pins().list(); len(inMaps) > 0 || err != nil {
		t.Errorf("the hook has %v, %v; want nothing", inMaps, err)
	}
}

func TestAMissingFeatureIsNamedWithItsKernel(t *testing.T) {
	all := requirements()
	for i := range all {
		all[i].probe = func() error { return nil }
	}
	must(t, firstUnmet(all))
	for errno, want := range map[error]string{
		unix.EINVAL: "lacks getpeername hooks, first in Linux 5.8",
		unix.EPERM:  "not permitted to use getpeername hooks",
	} {
		all[3].probe = func() error { return errno }
		if err := firstUnmet(all); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAFolderThatIsNotACgroupIsRefused(t *testing.T) {
	if _, err := (Options{Cgroup: t.TempDir()}).cgroup(); err == nil || !strings.Contains(err.Error(), "cgroup v2") {
		t.Errorf("got %v", err)
	}
}
