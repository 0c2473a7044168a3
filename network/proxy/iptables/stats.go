package iptables

import (
	"context"

	"keelson/internal/ipfamily"
	"keelson/internal/xtables"
)

// Stats describe the rules as of one Replace or Update. Unlike the back end,
// they are safe for concurrent use.
type Stats struct {
	Tables []TableStats
	// InvalidDropped counts the packets that were dropped because conntrack marked
	// them invalid, and LocalhostAccepted the connections to NodePorts on localhost.
	InvalidDropped, LocalhostAccepted Counter
}

// TableStats count the rules in the back end's chains of one table.
type TableStats struct {
	Family ipfamily.Family
	Name   string
	// Last is how many of them the last sync wrote.
	Total, Last int
}

// Stats returns the state after a Replace or Update that succeeded.
func (d *Dataplane) Stats() *Stats {
	s := &Stats{InvalidDropped: Counter{table: "filter", chain: forwardChain}, LocalhostAccepted: Counter{table: "nat", chain: externalMasqChain}}
	for _, r := range d.rulesets {
		for _, t := range []*table{r.nat, r.filter} {
			s.Tables = append(s.Tables, TableStats{r.tool.Family, t.name, t.total, t.last})
		}
		if !d.settings.TCPBeLiberal {
			s.InvalidDropped.tools = append(s.InvalidDropped.tools, r.tool)
		}
		if r.servesLoopback() {
			s.LocalhostAccepted.tools = append(s.LocalhostAccepted.tools, r.tool)
		}
	}
	return s
}

// A Counter is the packet counter of a chain's first rule, in each IP family that has the rule.
type Counter struct {
	tools        []*xtables.Tool
	table, chain string
}

// Read returns the number of packets since the last Replace.
func (c Counter) Read(ctx context.Context) (sum uint64, _ error) {
	for _, tool := range c.tools {
		count, err := tool.Packets(ctx, c.table, c.chain)
		if err != nil {
			return 0, err
		}
		sum += count
	}
	return sum, nil
}
