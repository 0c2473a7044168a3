package proxy

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/internal/xtables"
)

// ForwardingDrops describes the sysctls and firewall rules that may drop packets that the node forwards for pods. They
// are only hints for `keelson why`: whether a rule drops a packet depends on the rules around it, and rules that cannot
// be read are left out.
func (p *Proxy) ForwardingDrops(ctx context.Context, family ipfamily.Family) (found []string) {
	sysctl, table := "net/ipv4/ip_forward", byte(unix.NFPROTO_IPV4)
	if family == ipfamily.IPv6 {
		sysctl, table = "net/ipv6/conf/all/forwarding", unix.NFPROTO_IPV6
	}
	if text, err := os.ReadFile("/proc/sys/" + sysctl); err == nil && strings.TrimSpace(string(text)) == "0" {
		found = append(found, "the sysctl "+strings.ReplaceAll(sysctl, "/", ".")+" is 0")
	}
	var commands []string
	if tool, err := xtables.Open(ctx, family); err == nil {
		commands, _ = tool.ListChain(ctx, "filter", "FORWARD")
	}
	for _, command := range commands {
		if strings.HasSuffix(command, " DROP") || strings.Contains(command, " -j REJECT") {
			found = append(found, "`"+command+"`")
		}
	}
	chains, _ := nfnl.DroppingChains(ctx, unix.NF_INET_FORWARD)
	for _, c := range chains {
		named := c.Table == nfnl.Table{Family: table, Name: "filter"} && c.Name == "FORWARD" &&
			slices.ContainsFunc(commands, func(command string) bool { return strings.HasSuffix(command, "-P FORWARD DROP") })
		if !named && (c.Table.Family == table || c.Table.Family == unix.NFPROTO_INET) {
			found = append(found, fmt.Sprintf("chain %s of nftables table %s has the policy drop", c.Name, c.Table.Name))
		}
	}
	return found
}
