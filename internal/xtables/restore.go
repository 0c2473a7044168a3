package xtables

import (
	"bytes"
	"context"
	"slices"
	"strconv"
)

// Restore applies a script, and leaves alone the chains that it does not name.
func (t *Tool) Restore(ctx context.Context, script *Script) error {
	if err := t.deleteByHandle(ctx, script.byHandle); err != nil || script.commits == 0 {
		return err
	}
	text := script.text.Bytes()
	if t.nft && slices.Equal(t.version, []int{1, 8, 4}) {
		// 1.8.4 parses each word after a chain's name as another line. It ignores the
		// policy of a user-defined chain, so write "#" there, which parses as a comment.
		text = bytes.ReplaceAll(text, []byte(chainSuffix+"\n"), []byte(" #\n"))
	}
	return run(ctx, text, t.program+"-restore", "-w", strconv.Itoa(lockWaitSeconds), "--noflush")
}

// A Script is input for iptables-restore: transactions that are applied in order.
type Script struct {
	text    bytes.Buffer
	commits uint32
	// byHandle has, by table, the rules to delete through netlink before the text is applied.
	byHandle map[string][]Jump
}

const chainSuffix = " - [0:0]"

// A Transaction is an atomic change to one table.
type Transaction struct {
	chains, rules, deletions bytes.Buffer
	byHandle                 []Jump
}

// WriteChain creates a chain, or replaces its rules.
func (t *Transaction) WriteChain(chain string, rules ...string) {
	writeLine(&t.chains, ":", chain, chainSuffix)
	for _, rule := range rules {
		writeLine(&t.rules, "-A ", chain, " ", rule)
	}
}

// DeleteChain removes a chain. No rule may jump to it at the end of the transaction.
func (t *Transaction) DeleteChain(chain string) {
	t.WriteChain(chain)
	writeLine(&t.deletions, "-X ", chain)
}

// Prepend puts a rule first in a chain.
func (t *Transaction) Prepend(chain, rule string) { writeLine(&t.rules, "-I ", chain, " ", rule) }

// Append puts a rule last in a built-in chain, or just before its unconditional DROP or REJECT.
func (t *Transaction) Append(kernel *Table, chain, rule string) {
	if end := kernel.finalDrop[chain]; end > 0 {
		writeLine(&t.rules, "-I ", chain, " ", strconv.Itoa(end), " ", rule)
	} else {
		writeLine(&t.rules, "-A ", chain, " ", rule)
	}
}

// DeleteJump removes a rule that was read from a built-in chain.
func (t *Transaction) DeleteJump(j Jump) {
	if j.handle != 0 {
		t.byHandle = append(t.byHandle, j)
	} else {
		t.DeleteRule(j.From, j.Rule)
	}
}

// DeleteDuplicateJumps keeps only the last of equal rules that jump from one built-in chain to another chain.
func (t *Transaction) DeleteDuplicateJumps(kernel *Table, from, to string) {
	last := map[string]Jump{}
	for _, j := range kernel.Jumps {
		if j.From == from && j.To == to {
			if earlier, duplicate := last[j.Rule]; duplicate {
				t.DeleteJump(earlier)
			}
			last[j.Rule] = j
		}
	}
}

// DeleteRule removes one rule, given as iptables prints it.
func (t *Transaction) DeleteRule(chain, rule string) { writeLine(&t.rules, "-D ", chain, " ", rule) }

// Add appends a transaction on a table, unless it is empty, and returns the script.
func (s *Script) Add(table string, t *Transaction) *Script {
	if len(t.byHandle) > 0 {
		if s.byHandle == nil {
			s.byHandle = map[string][]Jump{}
		}
		s.byHandle[table] = append(s.byHandle[table], t.byHandle...)
	}
	if t.chains.Len()+t.rules.Len() == 0 {
		return s
	}
	s.text.Grow(len(table) + t.chains.Len() + t.rules.Len() + t.deletions.Len() + len("*\nCOMMIT\n"))
	writeLine(&s.text, "*", table)
	for _, part := range []*bytes.Buffer{&t.chains, &t.rules, &t.deletions} {
		s.text.Write(part.Bytes())
	}
	writeLine(&s.text, "COMMIT")
	s.commits++
	return s
}

func writeLine(to *bytes.Buffer, parts ...string) {
	for _, part := range parts {
		to.WriteString(part)
	}
	to.WriteByte('\n')
}
