// Bench compares Keelson with the stock kubelet and kube-proxy. They take turns on
// one node of one lab, so both meet the same machine, runtime and control plane.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"keelson/test/lab"
)

// sizes say how much is measured.
type sizes struct {
	rounds, samples, pods, edits, qps int
}

func main() {
	var s sizes
	flag.IntVar(&s.rounds, "rounds", 2, "how many turns each agent gets")
	flag.IntVar(&s.samples, "samples", 10, "pods started and deleted one at a time, in each turn")
	flag.IntVar(&s.pods, "pods", 15, "pods on the node when memory is read")
	flag.IntVar(&s.edits, "edits", 1, "rounds that time a ConfigMap edit, for which stock needs over a minute")
	flag.IntVar(&s.qps, "qps", 50, "both agents' limit on API requests a second")
	flag.Parse()
	if flag.NArg() > 0 || min(s.rounds, s.samples, s.pods, s.qps) < 1 || s.edits < 0 || s.pods > maxPods {
		fmt.Fprintf(os.Stderr, "bench: takes only flags; sizes start at 1 (-edits at 0), and -pods ends at %d\n", maxPods)
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, s)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, s sizes) (err error) {
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Nodes: []lab.Agent{{}}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()

	b := &bench{sizes: s, cluster: cluster, node: cluster.Nodes[0], api: cluster.Client.CoreV1().Pods(namespace)}
	results := map[lab.Kind]*figures{lab.Keelson: {}, lab.Stock: {}}
	order := []lab.Kind{lab.Keelson, lab.Stock}
	for round := range s.rounds {
		for _, kind := range order {
			fmt.Fprintf(os.Stderr, "Round %d of %d: %s\n", round+1, s.rounds, kind)
			if err := b.turn(ctx, kind, round < s.edits, results[kind]); err != nil {
				return fmt.Errorf("%s: %w\nits log ends:\n%s", kind, err, b.logTail())
			}
		}
		slices.Reverse(order) // so that neither always goes first
	}

	setting, err := b.setting(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("\n%s\n\n", setting)
	if err := printTable(os.Stdout, s.pods, results[lab.Keelson], results[lab.Stock]); err != nil {
		return err
	}
	return errors.Join(verdict(results[lab.Keelson], results[lab.Stock]), volumeVerdict(results[lab.Keelson], results[lab.Stock]))
}
