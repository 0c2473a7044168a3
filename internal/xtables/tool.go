// Package xtables owns the conversation with the iptables programs: reading a
// table, applying a script, and noticing cheaply that rules may have changed.
package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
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
	Family  ipfamily.Family
	program string
	nft     bool
	version []int // major, minor and patch; nil if the program does not say
}

// Open checks that the programs are there, and learns their variant.
func Open(ctx context.Context, family ipfamily.Family, variant Variant) (*Tool, error) {
	t := &Tool{Family: family, program: "iptables" + string(variant)}
	if family == ipfamily.IPv6 {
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
	var major, minor, patch int
	if _, number, ok := strings.Cut(version, "tables v"); ok {
		if _, err := fmt.Sscanf(number, "%d.%d.%d", &major, &minor, &patch); err == nil {
			t.version = []int{major, minor, patch}
		}
	}
	return t, nil
}

// CheckVersion refuses programs that are too old to serve Services. Older legacy ones lack
// --random-fully and restore's -w. Older nft ones lose or repeat rules under --noflush.
func (t *Tool) CheckVersion() error {
	oldest, variant := []int{1, 6, 2}, "legacy"
	if t.nft {
		oldest, variant = []int{1, 8, 4}, "nf_tables"
	}
	if t.version == nil || slices.Compare(t.version, oldest) >= 0 {
		return nil
	}
	dotted := func(v []int) string { return fmt.Sprintf("%d.%d.%d", v[0], v[1], v[2]) }
	return fmt.Errorf("%s %s (%s) is too old: install %s or later", t.program, dotted(t.version), variant, dotted(oldest))
}

// Find is Open for a caller that must tell a kernel without the family's nat table from a failure.
func Find(ctx context.Context, family ipfamily.Family, variant Variant) (*Tool, error) {
	t, err := Open(ctx, family, variant)
	if err != nil {
		return nil, err
	}
	if t.nft {
		_, err = generation() // the program would fail on a rule of someone else's that it cannot print
	} else {
		_, err = run(ctx, nil, t.program, "-w", "5", "-t", "nat", "-S", "OUTPUT")
	}
	switch {
	case err == nil:
		return t, nil
	case errors.Is(err, nfnl.ErrAbsent), strings.Contains(err.Error(), "Table does not exist"), strings.Contains(err.Error(), "not supported"):
		return nil, fmt.Errorf("the nat table is %w: %w", ErrAbsent, err)
	}
	return nil, err
}

// FindAll returns a tool for each family that the node has iptables for. One
// family's error does not keep the other's tool from being returned.
func FindAll(ctx context.Context, variant Variant) (tools []*Tool, failure error) {
	for _, family := range []ipfamily.Family{ipfamily.IPv4, ipfamily.IPv6} {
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
	if err := t.deleteByHandle(ctx, script.stored); err != nil || script.commits == 0 {
		return err
	}
	text := script.text.Bytes()
	if t.nft && slices.Equal(t.version, []int{1, 8, 4}) {
		// This release reads each further word of a chain's line as a line of its own. It
		// ignores the policy of a chain that is not built in, and this one reads as a comment.
		text = bytes.ReplaceAll(text, []byte(chainSuffix+"\n"), []byte(" #\n"))
	}
	_, err := run(ctx, text, t.program+"-restore", "-w", "5", "--noflush")
	return err
}

// Packets returns how many packets a chain's first rule has matched since it was written.
func (t *Tool) Packets(ctx context.Context, table, chain string) (uint64, error) {
	if t.nft {
		// Each scrape asks, and a program costs far more than a netlink request.
		return t.netlinkTable(table).Packets(ctx, chain)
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
