package why

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"keelson/internal/diagnosis"
)

// CompleteCommand is the hidden subcommand that shells, and kubectl, call with the words typed so far.
const CompleteCommand = "__complete"

const completeTimeout = 2 * time.Second

func printCompletion(shell string, out io.Writer) error {
	script := map[string]string{
		"bash": `_keelson() { mapfile -t COMPREPLY < <(keelson __complete "${COMP_WORDS[@]:1:COMP_CWORD}"); }
complete -F _keelson keelson`,
		"zsh": `_keelson() { compadd -- ${(f)"$(keelson __complete "${(@)words[2,CURRENT]}")"}; }
compdef _keelson keelson`,
		"fish": `complete -c keelson -f -a '(set -l word (commandline -ct); keelson __complete (commandline -opc)[2..] "$word")'`,
	}[shell]
	if script == "" {
		return fmt.Errorf("completion: got %q, want bash, zsh or fish", shell)
	}
	_, err := fmt.Fprintln(out, script)
	return err
}

// complete prints the completions of the last word. After an error, it prints none.
func (c *command) complete(ctx context.Context, words []string, out io.Writer) error {
	if len(words) == 0 {
		words = []string{""}
	}
	typed, last := words[:len(words)-1], words[len(words)-1]
	// A flag that still lacks its value is an error here, and those before it are set.
	_ = c.flags.Parse(typed)
	var completions []string
	if from, err := c.source(); err == nil {
		ctx, cancel := context.WithTimeout(ctx, completeTimeout)
		defer cancel()
		completions = c.completions(ctx, from, typed, last)
	}
	slices.Sort(completions)
	var text string
	for _, completion := range slices.Compact(completions) {
		if completion != "" && strings.HasPrefix(completion, last) {
			text += completion + "\n"
		}
	}
	if c.plugin {
		text += ":4\n" // cobra's directive for no completion of file names
	}
	_, err := io.WriteString(out, text)
	return err
}

func (c *command) completions(ctx context.Context, from source, typed []string, last string) (completions []string) {
	list := func(t target, word func(diagnosis.Report) string) {
		reports, _ := fetchReports(ctx, from, t)
		for _, r := range reports {
			completions = append(completions, word(r))
		}
	}
	nodes := func(prefix string) {
		names, _ := from.nodes(ctx, target{resource: "pods"})
		for _, name := range names {
			completions = append(completions, prefix+printable(name))
		}
	}
	previous, args := "", c.flags.Args()
	if len(typed) > 0 {
		previous = typed[len(typed)-1]
	}
	switch {
	case previous == "-o" || previous == "--output":
		return []string{"text", "json"}
	case previous == "-n" || previous == "--namespace":
		list(target{resource: "pods"}, func(r diagnosis.Report) string { return r.Namespace })
	case previous == "--node":
		nodes("")
	case strings.HasPrefix(last, "-"):
		c.flags.VisitAll(func(flag *pflag.Flag) { completions = append(completions, "--"+flag.Name) })
	case len(args) == 0 && c.plugin:
		return []string{"why", "pods"}
	case len(args) == 0:
		return []string{"why", "pods", "services", "proxy", "cleanup", "doctor", "install", "uninstall", "completion"}
	case slices.Equal(args, []string{"completion"}):
		return []string{"bash", "zsh", "fish"}
	case slices.Equal(args, []string{"why"}):
		namespace := cmp.Or(c.namespace, from.namespace())
		if c.plugin && c.node == "" {
			nodes("node/")
		} else {
			completions = []string{"node"}
		}
		// Pods come last, since one node that hangs takes all the time that is left.
		list(target{resource: "services", namespace: namespace}, func(r diagnosis.Report) string { return "service/" + r.Name })
		list(target{resource: "pods", namespace: namespace}, func(r diagnosis.Report) string { return r.Name })
	}
	return completions
}
