// Eviction times how long a pod lives once it has taken its node past the hard memory
// threshold. Keelson and the stock kubelet take turns on one node of limited memory.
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
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/test/harness/lab"
)

const (
	// budget is the most that Keelson's median may be, as a share of stock's.
	budget = 0.25

	memory, threshold = 2048 << 20, 1280 << 20
	// The pod stays well below the node's limit, and obeys SIGTERM at once.
	hog = "trap 'exit 0' TERM; dd if=/dev/zero bs=1000M count=1 | sleep 3600 & wait"
	// beat is the period of stock's eviction loop.
	beat        = 10 * time.Second
	waitTimeout = 2 * time.Minute
)

func main() {
	samples := flag.Int("samples", 5, "evictions by each agent")
	notify := flag.Bool("memcg-notification", false, "turn on stock's kernelMemcgNotification, which is off by default")
	flag.Parse()
	if flag.NArg() > 0 || *samples < 1 {
		fmt.Fprintln(os.Stderr, "eviction: takes only flags, and -samples starts at 1")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, *samples, *notify)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "eviction:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, samples int, notify bool) (err error) {
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Nodes: []lab.Agent{{}}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	node := cluster.Nodes[0]
	if err := node.Confine(ctx, lab.Limits{Memory: memory}); err != nil {
		return err
	}
	config := fmt.Sprintf(`{evictionHard: {memory.available: "%d"}, evictionPressureTransitionPeriod: 1s, kernelMemcgNotification: %t}`, threshold, notify)
	medians := map[lab.Kind]float64{}
	for _, kind := range []lab.Kind{lab.Keelson, lab.Stock} {
		times, err := measureAgent(ctx, cluster, lab.Agent{Kind: kind, Config: config, NoProxy: true}, samples)
		if err != nil {
			log, _ := node.Log() // Without one, the error has to do.
			return fmt.Errorf("%s: %w\nits log ends:\n%s", kind, err, log[max(0, len(log)-4000):])
		}
		slices.Sort(times)
		medians[kind] = (times[(samples-1)/2] + times[samples/2]) / 2
		fmt.Printf("Memory threshold crossed, to the pod's memory freed, %s: median %.3f s of %.3f\n", kind, medians[kind], times)
	}
	ratio := medians[lab.Keelson] / medians[lab.Stock]
	fmt.Printf("Keelson / stock: %.2g (stock is %s, with kernelMemcgNotification %t)\n", ratio, cluster.Cache.Version, notify)
	if ratio > budget {
		return fmt.Errorf("the ratio may be at most %g", budget)
	}
	return nil
}

// measureAgent returns one agent's samples, in seconds.
func measureAgent(ctx context.Context, cluster *lab.Cluster, agent lab.Agent, samples int) (times []float64, err error) {
	node := cluster.Nodes[0]
	if err := node.Start(ctx, agent); err != nil {
		return nil, err
	}
	if err := node.WaitReady(ctx); err != nil {
		return nil, err
	}
	for i := range samples {
		// Otherwise each pod would meet stock's loop at the same point.
		if agent.Kind == lab.Stock {
			select {
			case <-time.After(beat * time.Duration(i) / time.Duration(samples)):
			case <-ctx.Done():
			}
		}
		took, err := sample(ctx, cluster, fmt.Sprint(agent.Kind, "-", i))
		if err != nil {
			return nil, err
		}
		times = append(times, took.Seconds())
	}
	return times, node.Stop(ctx)
}

// sample reads the node's cgroup from outside, so neither agent's own view enters the figure.
func sample(ctx context.Context, cluster *lab.Cluster, name string) (took time.Duration, err error) {
	node, pods := cluster.Nodes[0], cluster.Client.CoreV1().Pods("default")
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: v1.PodSpec{
		NodeName: node.Name, Containers: []v1.Container{{Name: "app", Image: lab.Busybox, Command: []string{"sh", "-c", hog}}},
	}}
	const quick, slow = 5 * time.Millisecond, 200 * time.Millisecond
	var crossed time.Time
	for _, step := range []struct {
		what  string
		every time.Duration
		done  wait.ConditionWithContextFunc
	}{
		{"to be created", slow, func(ctx context.Context) (bool, error) {
			_, err := pods.Create(ctx, pod, metav1.CreateOptions{})
			if apierrors.IsForbidden(err) { // A new cluster has no default account yet.
				return false, nil
			}
			return true, err
		}},
		{"to cross the threshold", quick, func(context.Context) (bool, error) {
			used, err := node.WorkingSet()
			crossed = time.Now()
			return used > memory-threshold, err
		}},
		{"to be killed", quick, func(context.Context) (bool, error) {
			used, err := node.WorkingSet()
			took = time.Since(crossed)
			return used < memory-threshold-64<<20, err
		}},
		{"to show as evicted", slow, func(ctx context.Context) (bool, error) {
			now, err := pods.Get(ctx, name, metav1.GetOptions{})
			// Stock may report an evicted pod as Succeeded, if its container exits with 0.
			return err == nil && (now.Status.Reason == "Evicted" || now.Status.Phase == v1.PodSucceeded), err
		}},
		{"to be deleted", slow, func(ctx context.Context) (bool, error) { return true, pods.Delete(ctx, name, metav1.DeleteOptions{}) }},
		{"to leave no pressure", slow, noPressure(cluster)},
	} {
		if err := wait.PollUntilContextTimeout(ctx, step.every, waitTimeout, true, step.done); err != nil {
			return 0, fmt.Errorf("wait for pod %s %s: %w", name, step.what, err)
		}
	}
	return took, nil
}

// noPressure is met once the condition has been false for longer than stock takes to publish a true one.
func noPressure(cluster *lab.Cluster) wait.ConditionWithContextFunc {
	var since time.Time
	node, quiet := cluster.Nodes[0], 2*time.Second
	if node.Agent().Kind == lab.Stock {
		quiet += beat
	}
	return func(ctx context.Context) (bool, error) {
		stored, err := cluster.Client.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		if since.IsZero() || slices.ContainsFunc(stored.Status.Conditions, func(c v1.NodeCondition) bool {
			return c.Type == v1.NodeMemoryPressure && c.Status != v1.ConditionFalse
		}) {
			since = time.Now()
		}
		return time.Since(since) > quiet, nil
	}
}
