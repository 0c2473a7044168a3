// Package xtables reads and writes iptables rules, as stock's pkg/util/iptables does.
//
// Single commands (the version, a probe, listing or creating a chain, inserting a jump) go
// through github.com/coreos/go-iptables. Whole tables are read with iptables-save, or through
// netlink where that cannot print them. Changes that must be atomic, the proxy's jumps among them,
// go to iptables-restore. The library has no call for either of those programs.
package xtables

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"strings"

	"github.com/coreos/go-iptables/iptables"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
)

// ErrAbsent says that the node has no iptables for a family, and so no rules.
var ErrAbsent = errors.New("not available on this node")

// A Tool runs the iptables programs of one IP family.
type Tool struct {
	Family  ipfamily.Family
	program string
	client  *iptables.IPTables // use it only inside call
	nft     bool               // the programs use nf_tables, not the legacy interface
	version []int              // major, minor and patch
}

// Open finds the programs in PATH, and reads their version and variant. All software
// on a node must use the same variant, so it never runs iptables-nft or iptables-legacy by name.
func Open(ctx context.Context, family ipfamily.Family) (*Tool, error) {
	t, protocol := &Tool{Family: family, program: "iptables"}, iptables.ProtocolIPv4
	if family == ipfamily.IPv6 {
		t.program, protocol = "ip6tables", iptables.ProtocolIPv6
		if _, err := os.Stat("/proc/sys/net/ipv6"); errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("IPv6 is %w", ErrAbsent)
		}
	}
	newClient := func() (err error) {
		t.client, err = iptables.New(iptables.Path(t.program), iptables.IPFamily(protocol), iptables.Timeout(lockWaitSeconds))
		return err
	}
	err := t.call(ctx, newClient)
	if errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%s is %w: it is not in PATH", t.program, ErrAbsent)
	} else if err != nil && !errors.Is(err, ErrBusy) {
		// The library drops the exit status and stderr of --version. Get them from a second run.
		if err = run(ctx, nil, t.program, "--version"); err == nil {
			err = t.call(ctx, newClient)
		}
	}
	if err != nil {
		return nil, err
	}
	major, minor, patch := t.client.GetIptablesVersion()
	t.version = []int{major, minor, patch}
	// The library parses the variant too, but has no method that returns it.
	t.nft = reflect.ValueOf(t.client).Elem().FieldByName("mode").String() == "nf_tables"
	return t, nil
}

// CheckVersion refuses programs that are too old to serve Services. Older legacy ones lack
// --random-fully and restore's -w. Older nft ones lose or repeat rules under --noflush.
func (t *Tool) CheckVersion() error {
	oldest, variant := []int{1, 6, 2}, "legacy"
	if t.nft {
		oldest, variant = []int{1, 8, 4}, "nf_tables"
	}
	if slices.Compare(t.version, oldest) >= 0 {
		return nil
	}
	dotted := func(v []int) string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }
	return fmt.Errorf("%s %s (%s) is too old: install %s or later", t.program, dotted(t.version), variant, dotted(oldest))
}

// Probe is Open, and also returns ErrAbsent if the kernel has no nat table for the family.
func Probe(ctx context.Context, family ipfamily.Family) (*Tool, error) {
	t, err := Open(ctx, family)
	if err != nil {
		return nil, err
	}
	if t.nft {
		_, err = nfnl.Generation() // listing a chain would fail on a native nftables rule in it
	} else {
		_, err = t.ListChain(ctx, "nat", "OUTPUT")
	}
	switch {
	case err == nil:
		return t, nil
	// The library's IsNotExist would also match a lock file that cannot be created.
	case errors.Is(err, nfnl.ErrAbsent), strings.Contains(err.Error(), "Table does not exist"), strings.Contains(err.Error(), "not supported"):
		return nil, fmt.Errorf("the nat table is %w: %w", ErrAbsent, err)
	}
	return nil, err
}

// ProbeAll returns a tool for each family that the node has iptables for. If one
// family fails, it returns the error together with the other family's tool.
func ProbeAll(ctx context.Context) (tools []*Tool, failure error) {
	for _, family := range []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6} {
		if tool, err := Probe(ctx, family); err == nil {
			tools = append(tools, tool)
		} else if !errors.Is(err, ErrAbsent) {
			failure = errors.Join(failure, err)
		}
	}
	return tools, failure
}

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
