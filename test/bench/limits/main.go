// Limits shows what one pod can cost a node. It tries each thing that a pod controls at ten times what
// real pods bring, on Keelson and on stock, and reports the agent's memory and descriptors against
// their resting level, and how long other pods take to start meanwhile.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"k8s.io/client-go/rest"

	"keelson/test/bench/apipods"
	"keelson/test/harness/lab"
)

func main() {
	var names []string
	for _, l := range loads() {
		names = append(names, l.name)
	}
	who := []string{string(lab.Keelson), string(lab.Stock)}
	subset := func(name, usage string, into *[]string) {
		all := *into
		flag.Func(name, usage+": some of "+strings.Join(all, ","), func(text string) error {
			*into = strings.Split(text, ",")
			if i := slices.IndexFunc(*into, func(word string) bool { return !slices.Contains(all, word) }); i >= 0 {
				return fmt.Errorf("there is no %q", (*into)[i])
			}
			return nil
		})
	}
	subset("who", "the agents", &who)
	subset("cases", "what is tried", &names)
	waitTimeout := flag.Duration("wait", time.Minute, "how long each step is awaited; a busy machine needs more")
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "limits: takes only flags")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, *waitTimeout, who, slices.DeleteFunc(loads(), func(l load) bool { return !slices.Contains(names, l.name) }))
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "limits:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, waitTimeout time.Duration, who []string, loads []load) (err error) {
	rest.SetDefaultWarningHandler(rest.NoWarnings{}) // Long names draw warnings, which would break up the table.
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Nodes: make([]lab.Agent, len(who))})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	api, err := apipods.Follow(ctx, cluster)
	if err != nil {
		return err
	}
	fmt.Printf("Stock is %s.\n\n%s", cluster.Cache.Version, header)
	for _, l := range loads {
		for i, kind := range who {
			t := &trial{api: api, node: cluster.Nodes[i], kind: lab.Kind(kind), name: l.name + "-" + kind, waitTimeout: waitTimeout}
			r, failed := t.run(ctx, l)
			if failed != nil {
				log, _ := t.node.Log() // Without one, the error has to do.
				return fmt.Errorf("%s: %w\nthe agent's log ends:\n%s", t.name, failed, log[max(0, len(log)-4000):])
			}
			fmt.Println(r.row(l.name, kind))
			if faults := r.faults(); t.kind == lab.Keelson && len(faults) > 0 {
				err = errors.Join(err, fmt.Errorf("%s: %s", l.name, strings.Join(faults, "; ")))
			}
		}
	}
	return err
}
