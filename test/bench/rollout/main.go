// Rollout counts the connections that fail while a Deployment is rolled, whose server exits at once on SIGTERM and has
// no preStop hook. Keelson and stock each get a cluster of two nodes, and both nodes send new connections throughout.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

const (
	name, address = "rolled", "10.96.0.80:80"
	waitTimeout   = 2 * time.Minute
	manifest      = `
apiVersion: v1
kind: Service
metadata: {name: rolled, namespace: default}
spec: {clusterIP: 10.96.0.80, selector: {app: rolled}, ports: [{port: 80, targetPort: 8080}]}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: rolled, namespace: default}
spec:
  replicas: 2
  selector: {matchLabels: {app: rolled}}
  template:
    metadata: {labels: {app: rolled}}
    spec:
      containers:
      - name: server
        image: registry.lab/` + labtest.PeerImage + `
        args: [serve]
        readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
`
)

func main() {
	rolls := flag.Int("rolls", 20, "how many times the Deployment is rolled")
	flag.Parse()
	if flag.NArg() > 0 || *rolls < 1 {
		fmt.Fprintln(os.Stderr, "rollout: takes only flags, and -rolls starts at 1")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, *rolls)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "rollout:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, rolls int) (missed error) {
	for _, c := range []struct {
		title    string
		agent    lab.Agent
		lossless bool
	}{
		{"Keelson", lab.Agent{Kind: lab.Keelson}, true},
		{"Keelson with --endpoint-removal-timeout=0", lab.Agent{Kind: lab.Keelson, Flags: []string{"--endpoint-removal-timeout=0"}}, false},
		{"Stock", lab.Agent{Kind: lab.Stock}, false},
	} {
		total, err := measure(ctx, c.agent, rolls)
		if err != nil {
			return fmt.Errorf("%s: %w", c.title, err)
		}
		fmt.Printf("%s: %d of %d connections failed in %d rollouts\n", c.title, total.Failures, total.Failures+total.Replies, rolls)
		if c.lossless && total.Failures > 0 {
			missed = fmt.Errorf("%s may lose no connection; the first failed %s", c.title, total.FirstFailure)
		}
	}
	return missed
}

func measure(ctx context.Context, agent lab.Agent, rolls int) (total traffic.Tally, err error) {
	cluster, err := lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-", os.Getpid()), Nodes: []lab.Agent{agent, agent}})
	if err != nil {
		return total, err
	}
	defer func() { err = errors.Join(err, cluster.Down()) }()
	if err := errors.Join(labtest.PushPeer(ctx, cluster), cluster.Apply(ctx, manifest)); err != nil {
		return total, err
	}
	if err := await(ctx, "the first pods", func(ctx context.Context) (bool, error) { return rolledOut(ctx, cluster) }); err != nil {
		return total, err
	}
	sending, stop := context.WithCancel(ctx)
	defer stop()
	loads := make([]traffic.Load, len(cluster.Nodes))
	for i, node := range cluster.Nodes {
		if err := await(ctx, "the Service", func(ctx context.Context) (bool, error) {
			_, err := traffic.Ask(ctx, node.Dial, address)
			return err == nil, nil
		}); err != nil {
			return total, err
		}
		loads[i].Start(sending, node.Dial, traffic.Fresh, address)
	}
	for i := range rolls {
		if err := roll(ctx, cluster, i); err != nil {
			return total, err
		}
	}
	for i := range loads {
		tally, err := finalTally(ctx, &loads[i])
		if err != nil {
			return total, err
		}
		total.Replies, total.Failures, total.FirstFailure = total.Replies+tally.Replies, total.Failures+tally.Failures, max(total.FirstFailure, tally.FirstFailure)
	}
	return total, nil
}

func roll(ctx context.Context, cluster *lab.Cluster, revision int) error {
	patch := fmt.Appendf(nil, `{"spec": {"template": {"metadata": {"annotations": {"revision": "%d"}}}}}`, revision)
	if _, err := cluster.Client.AppsV1().Deployments("default").Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return err
	}
	return await(ctx, "a rollout", func(ctx context.Context) (bool, error) { return rolledOut(ctx, cluster) })
}

// rolledOut reports whether the new pods are all available, and the old ones are gone.
func rolledOut(ctx context.Context, cluster *lab.Cluster) (bool, error) {
	d, err := cluster.Client.AppsV1().Deployments("default").Get(ctx, name, metav1.GetOptions{})
	if err != nil || !isComplete(d) {
		return false, err
	}
	pods, err := cluster.Client.CoreV1().Pods("default").List(ctx, metav1.ListOptions{LabelSelector: "app=" + name})
	return err == nil && len(pods.Items) == int(*d.Spec.Replicas), err
}

func isComplete(d *appsv1.Deployment) bool {
	s, want := d.Status, *d.Spec.Replicas
	return s.ObservedGeneration == d.Generation && s.Replicas == want && s.UpdatedReplicas == want && s.AvailableReplicas == want
}

// finalTally waits for one more reply on a load's only stream, so that a connection which hangs is counted.
func finalTally(ctx context.Context, load *traffic.Load) (last traffic.Tally, err error) {
	read := func() (tally traffic.Tally) {
		for _, tally = range load.Tallies() {
			break
		}
		return tally
	}
	before := read()
	err = await(ctx, "a last reply", func(context.Context) (bool, error) {
		last = read()
		return last.Replies > before.Replies, nil
	})
	return last, err
}

func await(ctx context.Context, what string, done wait.ConditionWithContextFunc) error {
	if err := wait.PollUntilContextTimeout(ctx, 200*time.Millisecond, waitTimeout, true, done); err != nil {
		return fmt.Errorf("wait for %s: %w", what, err)
	}
	return nil
}
