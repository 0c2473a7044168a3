package table

import (
	"errors"
	"fmt"
	"io/fs"
	"net"

	"keelson/internal/sysctl"
)

// FilterBridge has the packets between two pods on a bridge pass the table. That includes IPv6 in any cluster, since
// pods have link-local addresses.
func FilterBridge() error {
	err := errors.Join(sysctl.Ensure("net/bridge/bridge-nf-call-iptables", "1"), sysctl.Ensure("net/bridge/bridge-nf-call-ip6tables", "1"))
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if _, absent := net.InterfaceByName(Bridge); absent != nil {
		return nil
	}
	return fmt.Errorf("packets between pods on %s would bypass network policies: run `modprobe br_netfilter`", Bridge)
}
