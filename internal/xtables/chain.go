package xtables

import (
	"context"
	"strings"
)

// Chain returns one chain as the commands that make it: its policy, if it has one, and then its rules.
func (t *Tool) Chain(ctx context.Context, table, chain string) (commands []string, err error) {
	text, err := run(ctx, nil, t.program, "-w", "5", "-t", table, "-S", chain)
	for line := range strings.Lines(text) {
		if strings.HasPrefix(line, "-") {
			commands = append(commands, t.program+" "+strings.TrimSpace(line))
		}
	}
	return commands, err
}
