// Package xtables owns the conversation with the iptables programs: reading a
// table, applying a script, and noticing cheaply that rules may have changed.
package xtables

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"keelson/network/nftables/nfnl"
	"keelson/network/service"
)

// timeout bounds one run of a program. Tens of thousands of rules take minutes.
const timeout = 10 * time.Minute

// A Variant chooses the kernel interface that the programs use.
type Variant string

// The variants. A node must use one throughout, so the product uses System.
const (
	System Variant = ""
	NFT    Variant = "-nft"
	Legacy Variant = "-legacy"
)

// ErrAbsent says that the node has no iptables for a family, and so no rules.
var ErrAbsent = errors.New("not available on this node")

// ErrBusy says that a program met a held lock or a shortage, or was killed.
var ErrBusy = errors.New("it may work later")

// A Tool runs the iptables programs of one family.
type Tool struct {
	Family  service.Family
	program string
	nft     bool
}

// Open checks that the programs are there, and learns their variant.
func Open(ctx context.Context, family service.Family, variant Variant) (*Tool, error) {
	t := &Tool{Family: family, program: "iptables" + string(variant)}
	if family == service.IPv6 {
		t.program = "ip6tables" + string(variant)
		if _, err := os.Stat("/proc/sys/net/ipv6"); errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("IPv6 is %w", ErrAbsent)
		}
	}
	version, err := run(ctx, nil, t.program, "--version")
	if errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%s is %w: it is not in PATH", t.program, ErrAbsent)
	} else if err != nil {
		return nil, err
	}
	t.nft = strings.Contains(version, "nf_tables")
	return t, nil
}

// Find is Open for a caller that must tell a kernel without the family's nat table from a failure.
func Find(ctx context.Context, family service.Family, variant Variant) (*Tool, error) {
	t, err := Open(ctx, family, variant)
	if err != nil {
		return nil, err
	}
	if _, err := run(ctx, nil, t.program, "-w", "5", "-t", "nat", "-S", "OUTPUT"); err != nil {
		if strings.Contains(err.Error(), "Table does not exist") || strings.Contains(err.Error(), "not supported") {
			return nil, fmt.Errorf("the nat table is %w: %w", ErrAbsent, err)
		}
		return nil, err
	}
	return t, nil
}

// FindAll returns a tool for each family that the node has iptables for. One
// family's error does not keep the other's tool from being returned.
func FindAll(ctx context.Context, variant Variant) (tools []*Tool, failure error) {
	for _, family := range []service.Family{service.IPv4, service.IPv6} {
		if tool, err := Find(ctx, family, variant); err == nil {
			tools = append(tools, tool)
		} else if !errors.Is(err, ErrAbsent) {
			failure = errors.Join(failure, err)
		}
	}
	return tools, failure
}

// Restore applies a script, and leaves alone the chains that it does not name.
func (t *Tool) Restore(ctx context.Context, script *Script) error {
	if script.commits == 0 {
		return nil
	}
	_, err := run(ctx, script.text.Bytes(), t.program+"-restore", "-w", "5", "--noflush")
	return err
}

// Packets returns how many packets a chain's first rule has matched since it was written.
func (t *Tool) Packets(ctx context.Context, table, chain string) (uint64, error) {
	if t.nft {
		// Each scrape asks, and a program costs far more than a netlink request.
		kernel := nfnl.Table{Family: unix.NFPROTO_IPV4, Name: table}
		if t.Family == service.IPv6 {
			kernel.Family = unix.NFPROTO_IPV6
		}
		return kernel.Packets(ctx, chain)
	}
	rule, err := run(ctx, nil, t.program, "-w", "5", "-t", table, "-v", "-S", chain, "1")
	if err != nil {
		return 0, err
	}
	_, counters, _ := strings.Cut(rule, " -c ")
	text, _, _ := strings.Cut(counters, " ")
	packets, err := strconv.ParseUint(text, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s: chain %s has no counter in %q", t.program, chain, rule)
	}
	return packets, nil
}

// Scan streams a table: visit gets each chain with an empty rule, then each rule.
func (t *Tool) Scan(ctx context.Context, table string, visit func(chain, rule string)) error {
	return t.save(ctx, func(_, chain, rule string) { visit(chain, rule) }, "-t", table)
}

func (t *Tool) save(ctx context.Context, visit func(table, chain, rule string), args ...string) error {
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
				visit(table, chain, rule)
			}
		} else if line, ok := strings.CutPrefix(line, ":"); ok {
			chain, _, _ := strings.Cut(line, " ")
			visit(table, chain, "")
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

func run(ctx context.Context, input []byte, program string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.CombinedOutput()
	// The nft variant gives this status for a lack of rights too.
	const resourceProblem = 4
	if exit, ok := errors.AsType[*exec.ExitError](err); ok &&
		(!exit.Exited() || exit.ExitCode() == resourceProblem && !bytes.Contains(output, []byte("Permission denied"))) {
		err = fmt.Errorf("%w (%w)", err, ErrBusy)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(output))
	}
	return string(output), nil
}
