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
	// invalid and localhost have a tool for each IP family that has the rule with that counter.
	invalid, localhost []*xtables.Tool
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
	s := &Stats{}
	for _, r := range d.rulesets {
		for _, t := range []*table{r.nat, r.filter} {
			s.Tables = append(s.Tables, TableStats{r.tool.Family, t.name, t.total, t.last})
		}
		if !d.settings.TCPBeLiberal {
			s.invalid = append(s.invalid, r.tool)
		}
		if r.servesLoopback() {
			s.localhost = append(s.localhost, r.tool)
		}
	}
	return s
}

// InvalidDropped reads how many packets that conntrack marked invalid were
// dropped since the last Replace.
func (s *Stats) InvalidDropped(ctx context.Context) (uint64, error) {
	return packets(ctx, s.invalid, "filter", forwardChain)
}

// LocalhostAccepted reads how many connections to NodePorts on localhost were
// accepted since the last Replace.
func (s *Stats) LocalhostAccepted(ctx context.Context) (uint64, error) {
	return packets(ctx, s.localhost, "nat", externalMasqChain)
}

func packets(ctx context.Context, tools []*xtables.Tool, table, chain string) (sum uint64, err error) {
	for _, tool := range tools {
		count, err := tool.Packets(ctx, table, chain)
		if err != nil {
			return 0, err
		}
		sum += count
	}
	return sum, nil
}
