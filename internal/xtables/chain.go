package xtables

import (
	"context"
	"fmt"
	"strings"
)

// ClearChain creates an empty chain, or flushes it if it exists.
func (t *Tool) ClearChain(ctx context.Context, table, chain string) error {
	return t.call(ctx, func() error { return t.client.ClearChain(table, chain) })
}

// ListChain returns the iptables commands that would recreate a chain: its policy or name, then its rules.
func (t *Tool) ListChain(ctx context.Context, table, chain string) (commands []string, _ error) {
	var lines []string
	if err := t.call(ctx, func() (err error) { lines, err = t.client.List(table, chain); return err }); err != nil {
		return nil, err
	}
	for _, line := range lines {
		if strings.HasPrefix(line, "-") { // others are warnings
			commands = append(commands, t.program+" "+strings.TrimSpace(line))
		}
	}
	return commands, nil
}

// Packets returns how many packets a chain's first rule has matched since it was written.
func (t *Tool) Packets(ctx context.Context, table, chain string) (packets uint64, _ error) {
	if t.nft {
		// Each metrics scrape calls this, and a process costs far more than a netlink request.
		return t.netlinkTable(table).Packets(ctx, chain)
	}
	var lines []string
	if err := t.call(ctx, func() (err error) { lines, err = t.client.ListWithCounters(table, chain); return err }); err != nil {
		return 0, err
	}
	rules := strings.Join(lines, "\n")
	_, counters, _ := strings.Cut(rules, " -c ")
	if _, err := fmt.Sscan(counters, &packets); err != nil {
		return 0, fmt.Errorf("%s: chain %s has no counter in %q", t.program, chain, rules)
	}
	return packets, nil
}
