// Package why owns the commands that explain a node: `keelson why`, `keelson pods`, their shell completion, and the
// same as a kubectl plugin. The daemon makes the diagnosis. This package fetches its reports and prints them.
package why

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"
	"k8s.io/apimachinery/pkg/util/validation"

	"keelson/cmd/keelson/internal/subcommand"
)

const (
	requestTimeout = 30 * time.Second
	// maxConcurrentNodes is how many nodes are queried at a time.
	maxConcurrentNodes = 32
	usage              = `Usage:
  %[1]s why [-n NAMESPACE] POD            say what a pod waits for, or why it failed
  %[1]s why [-n NAMESPACE] service/NAME   follow a Service from its selector to the kernel
  %[1]s why POD --to OTHER --port PORT    say whether network policies let a pod reach another, and which decides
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
	to, port                  string
	node, kubeconfig, context string
}

func newCommand(plugin bool) *command {
	c := &command{flags: subcommand.NewFlagSet(""), plugin: plugin}
	c.flags.StringVarP(&c.namespace, "namespace", "n", "", "the namespace; pods lists all if there is none")
	c.flags.StringVarP(&c.output, "output", "o", "text", "text or json")
	c.flags.StringVar(&c.to, "to", "", "the other end of a connection: POD, NAMESPACE/POD or an IP address")
	c.flags.StringVar(&c.port, "port", "", "that connection's port, as in 80, http or 53/udp")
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
	return newLocalSource(), nil
}

func (c *command) run(ctx context.Context, from source, colour bool, out io.Writer) error {
	if c.output != "text" && c.output != "json" {
		return fmt.Errorf("--output: got %q, want text or json", c.output)
	}
	t, err := parseTarget(c.flags.Args(), c.namespace, from.namespace())
	if err == nil && c.to+c.port != "" {
		t, err = withConnection(t, c.to, c.port)
	}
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

// A target is what a command asks about. A list has no name, and may have no namespace.
type target struct {
	resource, namespace, name string
	// connection continues the path of a pod, for a question about a connection from it.
	connection string
}

func (t target) path() string {
	if t.resource == "node" {
		return "/why/node"
	}
	return strings.TrimRight("/why/"+t.resource+"/"+t.namespace+"/"+t.name, "/") + t.connection
}

func parseTarget(words []string, namespace, defaultNamespace string) (target, error) {
	if len(words) == 1 && words[0] == "pods" {
		return checkNames(target{resource: "pods", namespace: namespace})
	}
	if len(words) < 2 || len(words) > 3 || words[0] != "why" {
		return target{}, errors.New("want `why POD`, `why service/NAME`, `why node` or `pods`; --help has more")
	}
	kind, name, typed := strings.Cut(strings.Join(words[1:], "/"), "/")
	if !typed && kind != "node" {
		kind, name = "pod", kind
	}
	t := target{namespace: cmp.Or(namespace, defaultNamespace), name: name}
	switch kind {
	case "pod", "pods", "po":
		t.resource = "pods"
	case "service", "services", "svc":
		t.resource = "services"
	case "node", "nodes", "no":
		return checkNames(target{resource: "node", name: name})
	default:
		return target{}, fmt.Errorf("cannot explain a %q: want pod, service or node; a namespace goes after -n", kind)
	}
	if name == "" {
		return target{}, fmt.Errorf("name the %s", kind)
	}
	return checkNames(t)
}

// checkNames refuses names that could change the request's URL path.
func checkNames(t target) (target, error) {
	for _, name := range []string{t.namespace, t.name} {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			return target{}, fmt.Errorf("%q is not a name that Kubernetes allows", name)
		}
	}
	return t, nil
}
