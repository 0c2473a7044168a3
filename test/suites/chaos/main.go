// Chaos churns pods and Services on two nodes under steady traffic, while it kills Keelson, restarts
// containerd, cuts off and delays the API server, flushes rules and fills the disk. Others write to pods
// and Nodes, edit the objects of starting pods, remove the files of running ones, and add rules of their own.
// It checks that no container ran again without cause, that no request failed, that statuses arrived
// and files came back, that what others wrote was kept, and that nothing leaked.
//
// The seed fixes the choice and the spacing of faults and pods. How they interleave is the machine's doing.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	// waitTimeout limits every wait. Only a failing run uses it up.
	waitTimeout    = 5 * time.Minute
	killsPerMinute = 7
)

type options struct {
	duration time.Duration
	seed     uint64
	calm     int
}

// A run is one lab and all that has been seen in it.
type run struct {
	options
	cluster *lab.Cluster
	nodes   []*node
	began   time.Time
	results results
	// madeEachFault is set once each kind of fault has been made.
	madeEachFault atomic.Bool
}

func main() {
	var o options
	flag.DurationVar(&o.duration, "duration", 30*time.Minute, fmt.Sprintf("how long faults go on, and longer if %d kills for each minute, or some kind of fault, have not been made by then", killsPerMinute))
	flag.Uint64Var(&o.seed, "seed", rand.Uint64N(1e9), "the seed; the default is random")
	flag.IntVar(&o.calm, "calm", 20, "pods for each node in the last stretch, which has no faults")
	flag.Parse()
	if flag.NArg() > 0 || o.duration <= 0 || o.calm <= goroutineSlack {
		fmt.Fprintf(os.Stderr, "chaos: takes only flags; -duration must be positive, and -calm above %d, or a leak for each pod would pass\n", goroutineSlack)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := (&run{options: o, began: time.Now()}).whole(ctx)
	stop()
	if err != nil {
		fmt.Fprintf(os.Stderr, "FAIL with -seed=%d -duration=%s: %v\n", o.seed, o.duration, err)
		os.Exit(1)
	}
	fmt.Printf("PASS with -seed=%d -duration=%s\n", o.seed, o.duration)
}

func (r *run) whole(ctx context.Context) (err error) {
	r.say("seed %d", r.seed)
	if _, err := labtest.Program(); err != nil {
		return err
	}
	name := fmt.Sprint("chaos-", os.Getpid())
	if r.cluster, err = lab.Up(ctx, lab.Options{Name: name, Nodes: make([]lab.Agent, 2)}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.cluster.Down()) }()

	err = r.phases(ctx)
	r.report()
	if err = errors.Join(err, r.results.failure()); err != nil {
		logs := filepath.Join(r.cluster.Cache.Dir, "results", name)
		return errors.Join(err, fmt.Errorf("the logs are in %s", logs), r.cluster.SaveLogs(logs), r.saveObjects(logs))
	}
	return nil
}

func (r *run) phases(ctx context.Context) error {
	if err := r.setUp(ctx); err != nil {
		return err
	}
	loaded, stop := context.WithCancel(ctx)
	var senders sync.WaitGroup
	defer senders.Wait()
	defer stop()
	for _, n := range r.nodes {
		for _, s := range n.streams {
			senders.Go(func() { s.send(loaded, &r.results) })
		}
	}

	r.say("warming up, then measuring the starting level")
	if err := r.churnFor(ctx, 2*len(workloads()), 1); err != nil {
		return err
	}
	if err := r.eachNode(ctx, r.measureStart); err != nil {
		return err
	}
	if err := r.churnWithFaults(ctx); err != nil {
		return err
	}
	if err := r.eachNode(ctx, func(ctx context.Context, n *node) error { return n.Delay(ctx, 0) }); err != nil {
		return err
	}
	r.say("the last stretch: %d pods on each node, and no faults", r.calm)
	if err := r.churnFor(ctx, r.calm, 2); err != nil {
		return err
	}
	r.say("checking")
	return r.eachNode(ctx, r.checkEnd)
}

// churnWithFaults churns and makes faults until the time, the kills and the kinds of fault are used up.
func (r *run) churnWithFaults(ctx context.Context) error {
	kills, end := int(math.Ceil(r.duration.Minutes()*killsPerMinute)), time.Now().Add(r.duration)
	r.say("faults for %s, with at least %d kills", r.duration, kills)
	goesOn := func() bool {
		return time.Now().Before(end) || r.results.total(killed) < kills || !r.madeEachFault.Load()
	}
	group, ctx := errgroup.WithContext(ctx)
	repeat := func(stream uint64, step func(context.Context, *rand.Rand) error) {
		random := rand.New(rand.NewPCG(r.seed, stream))
		group.Go(func() (err error) {
			for err == nil && goesOn() {
				err = step(ctx, random)
			}
			return err
		})
	}
	for i, n := range r.nodes {
		repeat(uint64(100+i), func(ctx context.Context, random *rand.Rand) error { return r.kill(ctx, n, random) })
		repeat(uint64(200+i), func(ctx context.Context, random *rand.Rand) error {
			all := workloads()
			return errors.Join(r.runWorkload(ctx, n, all[random.IntN(len(all))], random), pause(ctx, random, 2*time.Second, 6*time.Second))
		})
		repeat(uint64(600+i), func(ctx context.Context, random *rand.Rand) error { return r.changeDelay(ctx, n, random) })
		repeat(uint64(700+i), r.otherWriters(n))
		repeat(uint64(800+i), func(ctx context.Context, random *rand.Rand) error { return r.foreignRules(ctx, n, random) })
	}
	repeat(300, r.faultStep())
	repeat(400, r.moveEndpoint)
	reported := time.Now()
	repeat(500, func(ctx context.Context, _ *rand.Rand) error {
		if time.Since(reported) >= time.Minute {
			reported = time.Now()
			r.say("%d kills, %d pods, %d requests answered, %d problems", r.results.total(killed), r.results.total(churned), r.results.total(answered), r.results.total(problems))
		}
		return labtest.Sleep(ctx, time.Second)
	})
	return group.Wait()
}

// churnFor takes each node through so many pods, of each kind in turn.
func (r *run) churnFor(ctx context.Context, pods int, stream uint64) error {
	return r.eachNode(ctx, func(ctx context.Context, n *node) (err error) {
		if err := r.restartIfExited(ctx, n); err != nil {
			return err
		}
		random, all := rand.New(rand.NewPCG(r.seed, stream)), workloads()
		for i := 0; i < pods && err == nil; i++ {
			err = r.runWorkload(ctx, n, all[i%len(all)], random)
		}
		return err
	})
}

func (r *run) eachNode(ctx context.Context, do func(context.Context, *node) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, n := range r.nodes {
		group.Go(func() error { return do(ctx, n) })
	}
	return group.Wait()
}

func (r *run) say(format string, args ...any) {
	fmt.Printf("%s %7s  %s\n", time.Now().Format(time.TimeOnly), time.Since(r.began).Round(time.Second), fmt.Sprintf(format, args...))
}

// eventually waits until check returns nil.
func eventually(ctx context.Context, what string, check func() error) error {
	return within(ctx, waitTimeout, what, check)
}

func within(ctx context.Context, limit time.Duration, what string, check func() error) error {
	for end := time.Now().Add(limit); ; {
		late := time.Now().After(end) // read first, so that the last look is taken after the limit
		err := check()
		if err == nil {
			return nil
		}
		if late {
			return fmt.Errorf("waited %s for %s: %w", limit, what, err)
		}
		if err := labtest.Sleep(ctx, 500*time.Millisecond); err != nil {
			return err
		}
	}
}

func pause(ctx context.Context, random *rand.Rand, least, most time.Duration) error {
	return labtest.Sleep(ctx, least+time.Duration(random.Int64N(int64(most-least))))
}
