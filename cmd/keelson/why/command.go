// Package why owns the commands that explain a node: `keelson why`, `keelson pods`, their shell completion, and the
// same as a kubectl plugin. The daemon makes the diagnosis. This package fetches its reports and prints them.
package why

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"keelson/cmd/keelson/internal/subcommand"
	"keelson/internal/diagnosis"
)

const (
	requestTimeout = 30 * time.Second
	// maxConcurrentNodes is how many nodes are queried at a time.
	maxConcurrentNodes = 32
	usage              = `Usage:
  %[1]s why [-n NAMESPACE] POD            say what a pod waits for, or why it failed
  %[1]s why [-n NAMESPACE] service/NAME   follow a Service from its selector to the kernel
  %[1]s why node                          explain the node's conditions and how near it is to eviction
  %[1]s pods [-n NAMESPACE]               list the node's pods, each with the step that blocks it
  %[1]s completion bash|zsh|fish          print a script that completes these commands

Flags:
%[2]s`
)

type command struct {
	flags                     *pflag.FlagSet
	plugin, help              bool
	namespace, output         string
	node, kubeconfig, context string
}

func newCommand(plugin bool) *command {
	c := &command{flags: subcommand.NewFlagSet(""), plugin: plugin}
	c.flags.StringVarP(&c.namespace, "namespace", "n", "", "the namespace; pods lists all if there is none")
	c.flags.StringVarP(&c.output, "output", "o", "text", "text or json")
	c.flags.BoolVarP(&c.help, "help", "h", false, "print this text, and exit")
	if plugin {
		c.flags.StringVar(&c.node, "node", "", "the node to ask, if not the pod's own, every node for pods, or the first for a Service")
		c.flags.StringVar(&c.kubeconfig, "kubeconfig", "", "as for kubectl")
		c.flags.StringVar(&c.context, "context", "", "as for kubectl")
	}
	return c
}

// Main runs the subcommand that args name. As a kubectl plugin, it reaches the daemons through the API server.
func Main(ctx context.Context, args []string, plugin bool, out *os.File) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	c := newCommand(plugin)
	if len(args) > 0 && args[0] == CompleteCommand {
		return c.complete(ctx, args[1:], out)
	}
	if err := c.flags.Parse(args); err != nil {
		return err
	}
	if c.help || c.flags.NArg() == 0 {
		program := "keelson"
		if plugin {
			program = "kubectl keelson"
		}
		_, err := fmt.Fprintf(out, usage, program, c.flags.FlagUsages())
		return err
	}
	if c.flags.Arg(0) == "completion" {
		return printCompletion(c.flags.Arg(1), out)
	}
	from, err := c.source()
	if err != nil {
		return err
	}
	colour := term.IsTerminal(int(out.Fd())) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"
	return c.run(ctx, from, colour, out)
}

func (c *command) source() (source, error) {
	if c.plugin {
		return newClusterSource(c.kubeconfig, c.context, c.node)
	}
	return newLocalSource(diagnosis.Socket), nil
}

func (c *command) run(ctx context.Context, from source, colour bool, out io.Writer) error {
	if c.output != "text" && c.output != "json" {
		return fmt.Errorf("--output: got %q, want text or json", c.output)
	}
	t, err := parseTarget(c.flags.Args(), c.namespace, from.namespace())
	if err != nil {
		return err
	}
	// One node that does not answer should not hide the pods of the others.
	reports, failure := fetchReports(ctx, from, t)
	if failure != nil && len(reports) == 0 {
		return failure
	}
	p := &page{colour: colour, now: time.Now()}
	encoder := json.NewEncoder(p)
	encoder.SetIndent("", "  ")
	switch list := t.resource == "pods" && t.name == ""; {
	case list && c.output == "json":
		err = encoder.Encode(reports)
	case list:
		p.pods(reports)
	case c.output == "json":
		err = encoder.Encode(reports[0])
	default:
		p.report(reports[0])
	}
	_, writeErr := p.WriteTo(out)
	return errors.Join(failure, err, writeErr)
}
