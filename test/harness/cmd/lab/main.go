// Lab starts, enters and stops Kubernetes clusters in namespaces on this machine.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"keelson/test/harness/lab"
)

const usage = `usage: lab [-name INSTANCE] [-version KUBERNETES] [-gates GATE=true,…] [-runtime RUNTIME] [-handlers] [-bridge] COMMAND

  setup [suite]            install what a cluster needs, and what upstream's e2e suite needs
  up [AGENT…]              start a node for each AGENT (keelson, stock or none; two keelson by default) and CoreDNS
  demo [AGENT]             start two nodes, call a Service across them, and restrict it with a NetworkPolicy
  down                     remove the instance
  keelson N [FLAG…]        start or restart Keelson on node N
  stock N [FLAG…]          start or restart stock kubelet and kube-proxy on node N
  stop N | kill N          end node N's agent with SIGTERM or SIGKILL; its pods keep running
  delay N DURATION         add to each round trip from node N to the API server, such as 100ms; 0 removes it
  dns                      deploy CoreDNS
  kubectl ARG…             run kubectl as an administrator
  hub COMMAND…             run a command beside the control plane
  on N COMMAND…            run a command on node N; its logs are in /var/log
  conformance [-h]         run upstream's e2e specs

RUNTIME is containerd, containerd-1.7 or cri-o. With -handlers, it also has the handler crun, and CRI-O runsc too.
With -bridge, the nodes have Keelson's built-in pod network, as they do for demo unless its AGENT is stock.
`

func main() {
	var o lab.Options
	flag.StringVar(&o.Name, "name", lab.DefaultName, "")
	flag.StringVar(&o.Version, "version", "", "")
	flag.StringVar(&o.Gates, "gates", "", "")
	flag.StringVar((*string)(&o.Runtime), "runtime", "", "")
	flag.BoolVar(&o.Handlers, "handlers", false, "")
	flag.BoolVar(&o.Bridge, "bridge", false, "")
	flag.Usage = func() { fmt.Fprint(os.Stderr, usage) }
	flag.Parse()
	if flag.NArg() == 0 {
		flag.Usage()
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process, and the guard cleans up
	if err := run(ctx, o, flag.Arg(0), flag.Args()[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o lab.Options, verb string, args []string) error {
	switch {
	case verb == "setup" && (len(args) == 0 || slices.Equal(args, []string{"suite"})):
		_, err := lab.Setup(ctx, o, len(args) == 1)
		return err
	case verb == "up":
		c, err := up(ctx, o, args)
		if err == nil {
			c.Detach()
		}
		return err
	case verb == "demo" && len(args) <= 1:
		return demo(ctx, o, slices.Concat(args, args))
	case verb == "down" && len(args) == 0:
		return lab.Down(o.Name)
	case verb == "conformance":
		return runConformance(ctx, o, args)
	case !slices.Contains([]string{"keelson", "stock", "stop", "kill", "delay", "dns", "kubectl", "hub", "on"}, verb):
		return fmt.Errorf("cannot run %q; see lab -h", strings.Join(append([]string{verb}, args...), " "))
	}
	c, err := lab.Attach(o.Name)
	if err != nil {
		return err
	}
	switch verb {
	case "dns":
		return c.DeployDNS(ctx)
	case "kubectl":
		return execOn(ctx, c.Hub, append([]string{"kubectl"}, args...))
	case "hub":
		return execOn(ctx, c.Hub, args)
	}
	return onNode(ctx, c, verb, args)
}

func up(ctx context.Context, o lab.Options, agents []string) (*lab.Cluster, error) {
	if len(agents) == 0 {
		agents = []string{"keelson", "keelson"}
	}
	for _, name := range agents {
		switch kind := lab.Kind(name); kind {
		case lab.Keelson, lab.Stock:
			o.Nodes, o.DNS = append(o.Nodes, lab.Agent{Kind: kind}), true
		case "none":
			o.Nodes = append(o.Nodes, lab.Agent{})
		default:
			return nil, fmt.Errorf("agent %q: want keelson, stock or none", name)
		}
	}
	return lab.Up(ctx, o)
}

func onNode(ctx context.Context, c *lab.Cluster, verb string, args []string) error {
	if len(args) == 0 {
		return fmt.Errorf("%s needs the number of a node", verb)
	}
	number, err := strconv.Atoi(strings.TrimPrefix(args[0], "node"))
	if err != nil || number < 1 || number > len(c.Nodes) {
		return fmt.Errorf("node %q: want a number from 1 to %d", args[0], len(c.Nodes))
	}
	node := c.Nodes[number-1]
	switch verb {
	case "on":
		return execOn(ctx, &node.Host, args[1:])
	case "kill":
		return node.Kill(ctx)
	case "delay":
		roundTrip, err := time.ParseDuration(strings.Join(args[1:], " "))
		if err != nil {
			return fmt.Errorf("delay needs a duration, such as 100ms: %w", err)
		}
		return node.Delay(ctx, roundTrip)
	}
	if err := node.Stop(ctx); err != nil || verb == "stop" {
		return err
	}
	if err := node.Start(ctx, lab.Agent{Kind: lab.Kind(verb), Flags: args[1:]}); err != nil {
		return err
	}
	return node.WaitReady(ctx)
}

// execOn replaces this process, so that the command has the terminal, the signals and the exit code.
func execOn(ctx context.Context, host *lab.Host, command []string) error {
	if len(command) == 0 {
		return errors.New("no command given")
	}
	cmd := host.Command(ctx, command...)
	if cmd.Err != nil {
		return cmd.Err
	}
	return syscall.Exec(cmd.Path, cmd.Args, cmd.Env)
}
