package xtables

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
)

// An entry is a rule or, if rule is empty, a chain. A table's chains come before its rules.
type entry struct {
	chain, rule string
	dropPolicy  bool   // of a chain: its policy
	handle      uint64 // of a rule that was read through netlink
}

// Read returns the named tables. It runs iptables-save once for all of them,
// because the nft variant fetches every table from the kernel to print any.
func (t *Tool) Read(ctx context.Context, names ...string) (map[string]*Table, error) {
	tables := map[string]*Table{}
	for _, name := range names {
		tables[name] = newTable()
	}
	failure := t.save(ctx, func(name string, e entry) {
		if table := tables[name]; table != nil {
			table.add(e)
		}
	})
	for _, name := range names {
		// The rule that iptables-save cannot print may be in another table. And
		// iptables-nft-save skips a table that holds a native nftables rule, but still succeeds.
		if failure != nil || t.nft && len(tables[name].Chains) == 0 {
			var err error
			if tables[name], err = t.ReadChains(ctx, name); err != nil {
				return nil, err
			}
		}
	}
	return tables, nil
}

// ReadChains is Read for one table, but may omit the rules of all other chains, if any is named. With the
// nft variant it runs no program, and its cost does not depend on the other rules.
func (t *Tool) ReadChains(ctx context.Context, name string, chains ...string) (*Table, error) {
	table := newTable()
	if t.nft {
		return table, t.dump(ctx, name, chains, table.add)
	}
	return table, t.save(ctx, func(_ string, e entry) { table.add(e) }, "-t", name)
}

// Scan streams a table: visit gets each chain with an empty rule, then each rule. If iptables-save
// cannot print the table, Scan starts again through netlink, with rules as formatRule writes them.
func (t *Tool) Scan(ctx context.Context, table string, visit func(chain, rule string)) error {
	printed := false
	err := t.save(ctx, func(_ string, e entry) { printed = true; visit(e.chain, e.rule) }, "-t", table)
	if t.nft && (err != nil || !printed) {
		return t.dump(ctx, table, nil, func(e entry) { visit(e.chain, e.rule) })
	}
	return err
}

func (t *Tool) save(ctx context.Context, visit func(table string, e entry), args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, t.program+"-save", args...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	var table string
	lines := bufio.NewScanner(stdout)
	for lines.Scan() {
		if line, ok := strings.CutPrefix(lines.Text(), "-A "); ok {
			if chain, rule, _ := strings.Cut(line, " "); rule != "" {
				visit(table, entry{chain: chain, rule: rule})
			}
		} else if line, ok := strings.CutPrefix(line, ":"); ok {
			chain, policy, _ := strings.Cut(line, " ")
			visit(table, entry{chain: chain, dropPolicy: strings.HasPrefix(policy, "DROP")})
		} else if name, ok := strings.CutPrefix(line, "*"); ok {
			table = name
		}
	}
	if lines.Err() != nil {
		cancel()
	}
	if err := errors.Join(lines.Err(), cmd.Wait()); err != nil {
		return fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args, " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}
