package bridge

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
)

const ethernetMTU = 1500

// An uplink caches which link has the node's address, since a busy node has thousands of addresses to search.
type uplink struct {
	ip    netip.Addr
	index int
}

// find returns the link that has the node's first address. If that is the loopback
// or none, as behind NAT, it returns a nameless link with the usual MTU.
func (u *uplink) find(ips []netip.Addr) (netlink.LinkAttrs, error) {
	unknown := netlink.LinkAttrs{MTU: ethernetMTU}
	if len(ips) == 0 {
		return unknown, nil
	}
	if u.ip != ips[0] {
		addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
		if err != nil {
			return unknown, fmt.Errorf("find the link that has %s: %w", ips[0], err)
		}
		for _, address := range addresses {
			if address.IP.Equal(ips[0].AsSlice()) {
				*u = uplink{ips[0], address.LinkIndex}
			}
		}
	}
	const loopback = 1
	if u.ip != ips[0] || u.index == loopback {
		return unknown, nil
	}
	link, err := netlink.LinkByIndex(u.index)
	if err != nil {
		*u = uplink{}
		return unknown, fmt.Errorf("read the link that has %s: %w", ips[0], err)
	}
	return *link.Attrs(), nil
}

// enableForwarding turns on IP forwarding in the pods' families, and passes bridged packets through netfilter. Without
// the latter, a Service's reply from a pod on the same bridge is not translated back.
func enableForwarding(ctx context.Context, own []netip.Prefix, uplink string) (err error) {
	if _, absent := os.Stat("/proc/sys/net/bridge"); absent != nil {
		ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
		defer cancel()
		if output, failure := exec.CommandContext(ctx, "modprobe", "br_netfilter").CombinedOutput(); failure != nil {
			err = fmt.Errorf("modprobe br_netfilter: %w: %s", failure, bytes.TrimSpace(output))
		}
	}
	for _, prefix := range own {
		if prefix.Addr().Is4() {
			err = errors.Join(err, replaceSysctl("ipv4/ip_forward", "0", "1"), replaceSysctl("bridge/bridge-nf-call-iptables", "0", "1"))
			continue
		}
		if uplink != "" {
			// At 1, a router ignores advertisements, and the node would lose its default route.
			err = errors.Join(err, replaceSysctl("ipv6/conf/"+uplink+"/accept_ra", "1", "2"))
		}
		err = errors.Join(err, replaceSysctl("ipv6/conf/all/forwarding", "0", "1"), replaceSysctl("bridge/bridge-nf-call-ip6tables", "0", "1"))
	}
	return err
}

// replaceSysctl sets a sysctl under net to the value to, if it has the value from.
func replaceSysctl(name, from, to string) error {
	path := "/proc/sys/net/" + name
	if text, err := os.ReadFile(path); err != nil || strings.TrimSpace(string(text)) != from {
		return err
	}
	return os.WriteFile(path, []byte(to), 0)
}
