package nfnl

import (
	"context"
	"encoding/binary"
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// A BaseChain is one that the kernel sends packets through.
type BaseChain struct {
	Table Table
	Name  string
}

// DroppingChains returns the chains of every table that are on an IP hook and have the policy drop.
func DroppingChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	const drop = 0 // NF_DROP
	return baseChains(ctx, hook, func(chain Attributes) bool { return is(chain.Find(unix.NFTA_CHAIN_POLICY), drop) })
}

// NATChains returns the chains of every table that are on an IP hook and can translate addresses.
func NATChains(ctx context.Context, hook uint32) ([]BaseChain, error) {
	return baseChains(ctx, hook, func(chain Attributes) bool { return chain.Find(unix.NFTA_CHAIN_TYPE).String() == "nat" })
}

func is(value Attributes, want uint32) bool {
	return len(value) == 4 && binary.BigEndian.Uint32(value) == want
}

func baseChains(ctx context.Context, hook uint32, wanted func(chain Attributes) bool) (chains []BaseChain, err error) {
	var c Conn
	defer c.Close()
	if err := c.send(message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP, 0, unix.NFPROTO_UNSPEC, nil)); err != nil {
		return nil, err
	}
	var refusal error
	err = c.receive(64<<10, func(reply syscall.NetlinkMessage) bool {
		if refusal = failure(reply); reply.Header.Type < unix.NLMSG_MIN_TYPE || len(reply.Data) < 4 || ctx.Err() != nil {
			return false
		}
		family, chain := reply.Data[0], Attributes(reply.Data[4:])
		if (family == unix.NFPROTO_INET || family == unix.NFPROTO_IPV4 || family == unix.NFPROTO_IPV6) &&
			is(chain.Find(unix.NFTA_CHAIN_HOOK, unix.NFTA_HOOK_HOOKNUM), hook) && wanted(chain) {
			chains = append(chains, BaseChain{Table{Family: family, Name: chain.Find(tableAttribute).String()}, chain.Find(unix.NFTA_CHAIN_NAME).String()})
		}
		return true
	})
	return chains, errors.Join(err, refusal, ctx.Err())
}
