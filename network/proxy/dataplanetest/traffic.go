package dataplanetest

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

const (
	// Port is where every host's server listens.
	Port = 8080
	// Timeout is the timeout for what must happen. Only a failing test waits that long.
	Timeout = 20 * time.Second
	// silenceTimeout is how long a test waits for what must not happen. A slow machine can
	// only make such a check pass.
	silenceTimeout = 100 * time.Millisecond
)

// A Reply says which server answered, and what source address it saw.
type Reply struct {
	Server string
	Source netip.Addr
}

func (h *Host) serve(t *testing.T, family ipfamily.Family) {
	reply := func(client net.Addr) []byte {
		return fmt.Appendf(nil, "%s %s", h.Name, netip.MustParseAddrPort(client.String()).Addr())
	}
	address := netip.AddrPortFrom(h.IP(family), Port).String()
	for _, protocol := range h.network.Protocols {
		config := net.ListenConfig{Control: control(family, protocol)}
		config.SetMultipathTCP(false)
		h.Do(func() {
			if protocol == service.UDP {
				socket, err := config.ListenPacket(t.Context(), "udp", address)
				must(t, err)
				go answerPackets(socket, reply)
			} else {
				listener, err := config.Listen(t.Context(), "tcp", address)
				must(t, err)
				go answerStreams(listener, reply)
			}
		})
	}
}

func answerPackets(socket net.PacketConn, reply func(net.Addr) []byte) {
	for {
		_, client, err := socket.ReadFrom(make([]byte, 1))
		if err != nil {
			return
		}
		_, _ = socket.WriteTo(reply(client), client) // the client notices
	}
}

func answerStreams(listener net.Listener, reply func(net.Addr) []byte) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer func() { _ = conn.Close() }()
			for {
				if _, err := conn.Read(make([]byte, 1)); err != nil {
					return
				}
				_, _ = conn.Write(reply(conn.RemoteAddr())) // the client notices
			}
		}()
	}
}

// control swaps an SCTP socket for the TCP one that package net has opened. One
// to one, the two are used alike.
func control(family ipfamily.Family, protocol service.Protocol) func(_, _ string, raw syscall.RawConn) error {
	if protocol != service.SCTP {
		return nil
	}
	// SCTP ignores "port unreachable" unless it is asked to report errors.
	domain, level, reportErrors := unix.AF_INET, unix.SOL_IP, unix.IP_RECVERR
	if family == ipfamily.IPv6 {
		domain, level, reportErrors = unix.AF_INET6, unix.SOL_IPV6, unix.IPV6_RECVERR
	}
	return func(_, _ string, raw syscall.RawConn) error {
		sctp, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		if err != nil {
			return err
		}
		var swapped error
		err = raw.Control(func(fd uintptr) { swapped = unix.Dup3(sctp, int(fd), unix.O_CLOEXEC) })
		return errors.Join(err, swapped, unix.SetsockoptInt(sctp, level, reportErrors, 1), unix.Close(sctp))
	}
}

// Dial connects from the host. For a port on the node, it uses the node's main address.
func (h *Host) Dial(to service.Address, timeout time.Duration) (conn net.Conn, err error) {
	if to.OnNode() {
		to.IP = h.network.Node.IP(to.Family())
	}
	// No port is used twice, so that no connection meets an old one's conntrack entry.
	from := netip.AddrPortFrom(h.IP(to.Family()), uint16(10000+h.network.ports.Add(1)%20000))
	if to.IP.IsLoopback() {
		from = netip.AddrPortFrom(to.IP, from.Port())
	}
	dialer, network := net.Dialer{Timeout: timeout, LocalAddr: net.TCPAddrFromAddrPort(from), Control: control(to.Family(), to.Protocol)}, "tcp"
	if to.Protocol == service.UDP {
		dialer.LocalAddr, network = net.UDPAddrFromAddrPort(from), "udp"
	}
	h.Do(func() { conn, err = dialer.Dial(network, netip.AddrPortFrom(to.IP, to.Port).String()) })
	return conn, err
}

// Exchange sends one request on a connection and reads the reply. Over UDP, it
// sends again each second.
func Exchange(conn net.Conn, timeout time.Duration) (Reply, error) {
	_, isUDP := conn.(*net.UDPConn)
	for buffer := make([]byte, 128); ; {
		wait := timeout
		if isUDP {
			wait = min(wait, time.Second)
		}
		timeout -= wait
		if _, err := conn.Write([]byte{'?'}); err != nil {
			return Reply{}, err
		}
		if err := conn.SetReadDeadline(time.Now().Add(wait)); err != nil {
			return Reply{}, err
		}
		n, err := conn.Read(buffer)
		if errors.Is(err, os.ErrDeadlineExceeded) && timeout > 0 {
			continue
		} else if err != nil {
			return Reply{}, err
		}
		server, source, _ := strings.Cut(string(buffer[:n]), " ")
		ip, err := netip.ParseAddr(source)
		return Reply{server, ip}, err
	}
}

// Request makes one request on a new connection.
func (h *Host) Request(to service.Address, timeout time.Duration) (Reply, error) {
	conn, err := h.Dial(to, timeout)
	if err != nil {
		return Reply{}, err
	}
	defer func() { _ = conn.Close() }()
	return Exchange(conn, timeout)
}

// Reaches checks that the host's requests go to each of the servers and to no
// other, and returns the source address that each saw.
func (h *Host) Reaches(t *testing.T, to service.Address, servers ...*Host) map[*Host]netip.Addr {
	t.Helper()
	// With three servers, missing one in so many fair tries has odds of 1 in 10^34.
	const least, most = 8, 200
	sources := map[*Host]netip.Addr{}
	for try := 0; try < least || len(sources) < len(servers); try++ {
		reply, err := h.Request(to, Timeout)
		at := slices.IndexFunc(servers, func(s *Host) bool { return s.Name == reply.Server })
		switch {
		case err != nil:
			t.Fatalf("%s to %s: %v", h.Name, to, err)
		case at < 0:
			t.Fatalf("%s to %s: reached %s, which it must not", h.Name, to, reply.Server)
		case try == most:
			t.Fatalf("%s to %s: reached only %d of %d servers", h.Name, to, len(sources), len(servers))
		}
		sources[servers[at]] = reply.Source
	}
	return sources
}

// ReachesAsItself is Reaches, and checks that the servers see the host's own address.
func (h *Host) ReachesAsItself(t *testing.T, to service.Address, servers ...*Host) {
	t.Helper()
	for server, source := range h.Reaches(t, to, servers...) {
		if source != h.IP(to.Family()) {
			t.Errorf("%s to %s: %s saw %s, want the client's own address", h.Name, to, server.Name, source)
		}
	}
}

// ReachesMasqueraded is Reaches, and checks that the servers see the node's address.
func (h *Host) ReachesMasqueraded(t *testing.T, to service.Address, servers ...*Host) {
	t.Helper()
	for server, source := range h.Reaches(t, to, servers...) {
		if want := IP(to.Family(), server.subnet, 1); source != want {
			t.Errorf("%s to %s: %s saw %s, want the node's %s", h.Name, to, server.Name, source, want)
		}
	}
}

// IsRefused checks that a request fails with an error, and not by waiting.
func (h *Host) IsRefused(t *testing.T, to service.Address) {
	t.Helper()
	if reply, err := h.Request(to, Timeout); !errors.Is(err, syscall.ECONNREFUSED) && !h.blockedLocally(to, err) {
		t.Errorf("%s to %s: got %v, %v; want a refusal", h.Name, to, reply, err)
	}
}

// IsIgnored checks that a request gets neither a reply nor an error.
func (h *Host) IsIgnored(t *testing.T, to service.Address) {
	t.Helper()
	reply, err := h.Request(to, silenceTimeout)
	if failure, ok := errors.AsType[net.Error](err); (!ok || !failure.Timeout()) && !h.blockedLocally(to, err) {
		t.Errorf("%s to %s: got %v, %v; want silence", h.Name, to, reply, err)
	}
}

// IsNotServed checks that a request gets no reply.
func (h *Host) IsNotServed(t *testing.T, to service.Address) {
	t.Helper()
	if reply, err := h.Request(to, silenceTimeout); err == nil {
		t.Errorf("%s to %s: reached %s, want no server", h.Name, to, reply.Server)
	}
}

// blockedLocally reports whether err is the EPERM for a datagram that the sender's own rules drop or reject.
func (h *Host) blockedLocally(to service.Address, err error) bool {
	return h == h.network.Node && to.Protocol == service.UDP && errors.Is(err, syscall.EPERM)
}
