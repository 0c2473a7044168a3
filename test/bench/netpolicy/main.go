// Netpolicy measures Keelson's network policies beside kube-network-policies, on one node of a cluster that has
// many policies and pods. They take turns, after a turn in which nothing enforces policies.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"keelson/test/harness/lab"
)

// These are the most that Keelson's figures may be: the first two as a share of kube-network-policies', and the third of the cost with no policy.
const changeBudget, memoryBudget, connectionBudget = 0.5, 0.5, 1.1

type size struct{ policies, pods, local, samples int }

func main() {
	var s size
	flag.IntVar(&s.policies, "policies", 1000, "policies in the cluster")
	flag.IntVar(&s.pods, "pods", 10_000, "pods on other nodes, which exist only in the API")
	flag.IntVar(&s.local, "local", 50, "pods that run on the node")
	flag.IntVar(&s.samples, "samples", 20, "changes of each kind")
	flag.Parse()
	if flag.NArg() > 0 || min(s.policies, s.pods, s.local, s.samples) < 1 || s.pods > 60_000 || s.local > 100 {
		fmt.Fprintln(os.Stderr, "netpolicy: takes only flags, which start at 1; -pods ends at 60000, and -local at 100")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, s)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "netpolicy:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, s size) (err error) {
	options := lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Bridge: true, Nodes: []lab.Agent{agent(false)}}
	cache, err := lab.Setup(ctx, options, false)
	if err != nil {
		return err
	}
	program, err := cache.Tool(ctx, otherName, "sigs.k8s.io/kube-network-policies/cmd/kube-network-policies/standard", otherVersion)
	if err != nil {
		return err
	}
	cluster, err := lab.Up(ctx, options)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	r := &rig{Cluster: cluster, node: cluster.Nodes[0], size: s}
	if err := r.populate(ctx); err != nil {
		return err
	}
	none, err := r.withKeelson(ctx, false)
	if err != nil {
		return fmt.Errorf("with no enforcement: %w", err)
	}
	own, err := r.withKeelson(ctx, true)
	if err != nil {
		return fmt.Errorf("with Keelson: %w", err)
	}
	if none.connection, own.connection, err = r.compareConnections(ctx); err != nil {
		return fmt.Errorf("time connections: %w", err)
	}
	other, err := r.withOther(ctx, program)
	if err != nil {
		return fmt.Errorf("with %s: %w", otherName, err)
	}

	fmt.Printf("%d policies, %d pods elsewhere and %d on the node. Medians, beside %s %s:\n", s.policies, s.pods, s.local, otherName, otherVersion)
	compare := func(what string, own, other, base, budget float64) {
		fmt.Printf("  %-55s Keelson %8.2f, the other %8.2f; ratio %.2f, at most %g\n", what, own, other, own/base, budget)
		if own/base > budget {
			err = errors.Join(err, fmt.Errorf("over budget: %s", what))
		}
	}
	compare(fmt.Sprintf("A policy's change to traffic, ms (%.2f to a watch)", none.policyChange), own.policyChange, other.policyChange, other.policyChange, changeBudget)
	compare(fmt.Sprintf("A peer's change to traffic, ms (%.2f to a watch)", none.peerChange), own.peerChange, other.peerChange, other.peerChange, changeBudget)
	compare(fmt.Sprintf("A new connection, µs (%.1f with no policy)", none.connection), own.connection, other.connection, none.connection, connectionBudget)
	compare("Added resident memory, MiB", own.memory-none.memory, other.memory, other.memory, memoryBudget)
	return err
}
