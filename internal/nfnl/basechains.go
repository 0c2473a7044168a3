package nfnl

import (
	"context"

	"golang.org/x/sys/unix"
)

// A BaseChain is a chain that is attached to a netfilter hook.
type BaseChain struct {
	Table Table
	Name  string
}

// DroppingChains returns the chains of every table that are on an IP hook and have the policy drop.
func DroppingChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	return baseChains(ctx, hook, hasDropPolicy)
}

// NATChains returns the chains of every table that are on an IP hook and can translate addresses.
func NATChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	return baseChains(ctx, hook, func(chain Attributes) bool { return chain.Find(unix.NFTA_CHAIN_TYPE).String() == "nat" })
}

func hasDropPolicy(chain Attributes) bool {
	const drop = 0 // NF_DROP
	policy := chain.Find(unix.NFTA_CHAIN_POLICY)
	return policy != nil && policy.Uint() == drop
}

func baseChains(ctx context.Context, hook uint32, wanted func(chain Attributes) bool) (chains []BaseChain, err error) {
	err = dump(ctx, unix.NFT_MSG_GETCHAIN, unix.NFPROTO_UNSPEC, nil, func(family uint8, chain Attributes) bool {
		isIP := family == unix.NFPROTO_INET || family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6
		if number := chain.Find(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM); isIP && number != nil && number.Uint() == uint64(hook) && wanted(chain) {
			chains = append(chains, BaseChain{Table{family, chain.Find(tableAttribute).String()}, chain.Find(unix.NFTA_CHAIN_NAME).String()})
		}
		return true
	})
	return chains, err
}
