package nftables

import (
	"slices"
	"strings"
	"testing"
	"time"

	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

func suite() dataplanetest.Suite {
	return dataplanetest.Suite{
		Open:  func(s service.Settings) service.Dataplane { return New(s) },
		Flush: func(t *testing.T) { dataplanetest.Run(t, "", "nft", "flush", "ruleset") },
		Dump: func(t *testing.T) string {
			// Chains and sets are listed in the order in which they were made.
			text := strings.TrimSuffix(dataplanetest.Run(t, "", "nft", "list", "ruleset"), "\n}\n")
			blocks := strings.Split(text, "\n\n")
			slices.Sort(blocks)
			return strings.Join(blocks, "\n")
		},
	}
}

func TestBehaviour(t *testing.T) {
	if dataplanetest.InNode(t) {
		suite().Behaviour(t)
	}
}

func TestUpdatesEqualReplace(t *testing.T) {
	if dataplanetest.InNode(t) {
		suite().Property(t)
	}
}

func TestAffinityOutlivesARestartButNotItsBackend(t *testing.T) {
	if !dataplanetest.InNode(t) {
		return
	}
	n := dataplanetest.NewNetwork(t)
	for _, family := range n.Families {
		vip := service.Address{IP: dataplanetest.IP(family, dataplanetest.ServiceSubnet, 1), Port: 80, Protocol: service.TCP}
		nodePort := service.Address{IP: family.Any(), Port: 30001, Protocol: service.TCP}
		restart := func(hosts ...*dataplanetest.Host) {
			f := service.Frontend{Address: vip, Service: "shop/cart", Affinity: time.Hour}
			for _, h := range hosts {
				f.Backends = append(f.Backends, h.Backend(family))
			}
			g := f
			g.Address, g.Kind = nodePort, service.NodePort
			must(t, New(dataplanetest.Settings()).Replace(t.Context(), []service.Frontend{f, g}))
		}
		for _, only := range []*dataplanetest.Host{n.A, n.B, n.Remote, n.A, n.Remote} {
			restart(only)
			n.Client.Reaches(t, vip, only)
			restart(n.A, n.B, n.Remote)
			n.Client.Reaches(t, nodePort, only)
		}
	}
}

func TestTheFirstReleasesTableIsReplacedInPlace(t *testing.T) {
	if dataplanetest.InNode(t) {
		suite().Upgrade(t, func() { dataplanetest.Run(t, "", "nft", "-f", "testdata/first-release.nft") })
	}
}
