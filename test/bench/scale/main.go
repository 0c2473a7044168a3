// Scale measures what a pod costs Keelson on a node of 100 pods and on one of 1,000. The runtime
// is simulated; the API server, the cgroups and the token volumes are real.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"keelson/test/bench/scale/simulated"
	"keelson/test/harness/lab"
)

const (
	few, many = 100, 1000
	fewRounds = 3
	socket    = "/run/simulated.sock"
)

func main() {
	rounds := flag.Int("rounds", 2, "rounds at 1,000 pods")
	idle := flag.Bool("idle", false, "also measure CPU at rest, in the first round of each size, which adds two minutes")
	profile := flag.String("profile", "", "a `folder` for CPU and heap profiles of the last round")
	flag.Parse()
	if flag.NArg() > 0 || *rounds < 1 {
		fmt.Fprintln(os.Stderr, "scale: takes only flags, and -rounds starts at 1")
		os.Exit(2)
	}
	var plan []round
	for i := range fewRounds {
		plan = append(plan, round{pods: few, idle: *idle && i == 0})
	}
	for i := range *rounds {
		plan = append(plan, round{pods: many, idle: *idle && i == 0})
	}
	plan[len(plan)-1].profile = *profile

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, plan)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "scale:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, plan []round) (err error) {
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Nodes: []lab.Agent{{}}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	// Protobuf spares the API server, which does most of the work here.
	config := rest.CopyConfig(cluster.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	node := cluster.Nodes[0]
	listener, err := net.Listen("unix", node.Path(socket))
	if err != nil {
		return err
	}
	b := &bench{node: node, client: client, runtime: simulated.New(node.Path("/"))}
	server := b.runtime.Server()
	defer server.Stop()
	go func() { _ = server.Serve(listener) }() // If it fails, the agent's log says that it has no runtime.

	costs := map[int]samples{few: {}, many: {}}
	for i, r := range plan {
		fmt.Fprintf(os.Stderr, "Round %d of %d: %d pods\n", i+1, len(plan), r.pods)
		if err := b.play(ctx, r, costs[r.pods]); err != nil {
			log, _ := node.Log() // Without one, the error has to do.
			return fmt.Errorf("%d pods: %w\nthe agent's log ends:\n%s", r.pods, err, log[max(0, len(log)-4000):])
		}
	}
	table, overBudget := compare(costs[few], costs[many])
	fmt.Print(table)
	return overBudget
}
