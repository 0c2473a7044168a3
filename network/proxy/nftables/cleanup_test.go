package nftables

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

// A change of mode deletes the table under traffic, which the new mode's rules must then get.
func TestDeletingTheTableRejectsNoPacket(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	n := dataplanetest.NewNetwork(t)
	vip := service.Address{IP: dataplanetest.IP(ipfamily.IPv4, dataplanetest.ServiceSubnet, 1), Port: 80, Protocol: service.UDP}
	frontends := []service.Frontend{{Address: vip, Service: "shop/cart", Backends: []service.Backend{n.A.Backend(ipfamily.IPv4)}}}
	ctx, stop := context.WithCancel(t.Context())
	var client sync.WaitGroup
	defer client.Wait()
	defer stop()
	client.Go(func() {
		for sent := 0; ctx.Err() == nil; sent++ {
			if err := send(netip.AddrPortFrom(vip.IP, vip.Port)); err != nil {
				t.Errorf("packet %d: %v", sent, err)
			}
		}
	})
	d := New(dataplanetest.Settings())
	for range 150 {
		must(t, d.Replace(t.Context(), frontends))
		must(t, d.Cleanup(t.Context()))
	}
}

// send sends the first packet of a flow, and fails if a rule rejects it.
func send(to netip.AddrPort) error {
	conn, err := net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	if _, err := conn.Write(nil); !errors.Is(err, unix.EPERM) {
		return nil
	}
	// The kernel gives EPERM for a packet that it drops too, which the client would send again.
	_ = conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond))
	if _, err := conn.Read(make([]byte, 1)); errors.Is(err, unix.ECONNREFUSED) {
		return err
	}
	return nil
}
