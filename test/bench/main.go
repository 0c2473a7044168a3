// Bench measures what pods cost on Keelson, beside two releases of stock and the runtime's floor.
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

	"keelson/test/bench/apipods"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/programs"
)

// The candidates.
const (
	keelson  = "keelson"
	oldStock = "stock-" + programs.DefaultVersion
	newStock = "stock-" + programs.NewestVersion
	theFloor = "floor"
)

func candidates() []string { return []string{keelson, theFloor, oldStock, newStock} }

// options say what is measured, and how much.
type options struct {
	rounds, samples, pods, qps int
	idle                       time.Duration
	who, parts                 []string
	version, chart, profiles   string
}

func main() {
	o := options{who: candidates(), parts: partNames()}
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
	subset("who", "what is measured", &o.who)
	subset("parts", "what each round measures", &o.parts)
	flag.IntVar(&o.rounds, "rounds", 3, "how many times each is measured")
	flag.IntVar(&o.samples, "samples", 12, "pods started and deleted one at a time, in each round")
	flag.IntVar(&o.pods, "pods", maxPods, "pods on the full node")
	flag.IntVar(&o.qps, "qps", 50, "each agent's limit on API requests a second")
	flag.DurationVar(&o.idle, "idle", 4*scrapeEvery, "how long the full node is watched at rest, in each round")
	flag.StringVar(&o.version, "version", programs.NewestVersion, "the control plane's release")
	flag.StringVar(&o.chart, "chart", "", "an SVG file to draw the figures in")
	flag.StringVar(&o.profiles, "profiles", "", "a folder for Keelson's profiles, whose taking adds to its figures")
	flag.Parse()
	if flag.NArg() > 0 || min(o.rounds, o.samples, o.pods, o.qps) < 1 || o.pods > maxPods || o.idle < 2*scrapeEvery || o.idle%scrapeEvery != 0 {
		fmt.Fprintf(os.Stderr, "bench: takes only flags; sizes start at 1, -pods ends at %d, and -idle is two or more times %s\n", maxPods, scrapeEvery)
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) (err error) {
	for _, name := range o.who {
		if version, stock := strings.CutPrefix(name, "stock-"); stock {
			if _, err := lab.Setup(ctx, lab.Options{Version: version}, false); err != nil {
				return err
			}
		}
	}
	// Each has a node of its own, since one release's checkpoints may stop another.
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Version: o.version, Audit: true, Nodes: make([]lab.Agent, len(o.who))})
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

	all := results{}
	var order []*candidate
	for i, name := range o.who {
		c, err := newCandidate(ctx, o, name, api, cluster.Nodes[i])
		if err != nil {
			return err
		}
		order, all[name] = append(order, c), c.figures
	}
	for round := range o.rounds {
		for _, c := range order {
			fmt.Fprintf(os.Stderr, "%s Round %d of %d: %s\n", time.Now().Format(time.TimeOnly), round+1, o.rounds, c.name)
			if err := c.runRound(ctx, round); err != nil {
				// What has been measured took long.
				return errors.Join(fmt.Errorf("%s: %w\n%s", c.name, err, c.logTail()), printFigures(os.Stdout, all))
			}
		}
		order = append(order[1:], order[0]) // so that none always goes first
	}

	setting, err := order[0].setting(ctx)
	fmt.Printf("\n%s\n\n", setting)
	err = errors.Join(err, printFigures(os.Stdout, all), printClusterLoad(os.Stdout, all, o.pods))
	if o.chart != "" {
		err = errors.Join(err, os.WriteFile(o.chart, chart(all), 0o644))
	}
	return errors.Join(err, missedTargets(all))
}
