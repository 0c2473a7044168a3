package differential

import (
	"context"
	_ "embed"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"

	"keelson/test/harness/criproxy"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/lab/sandbox"
)

//go:embed testdata/objects.yaml
var objectsYAML string

// A side is one of the two nodes. Each has a namespace, so that its pods can have the same names.
type side struct {
	kind    lab.Kind
	cluster *lab.Cluster
	node    *lab.Node
	proxy   *criproxy.Proxy
	names   names
	cases   []podCase

	mu       sync.Mutex
	versions map[string][]*v1.Pod        // of each pod, oldest first
	events   map[string]sets.Set[string] // of each pod, as "Warning Failed"
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startLab(t *testing.T) (stock, keelson *side) {
	if err := sandbox.Check(); err != nil {
		t.Fatal(err)
	}
	cluster, err := lab.Up(t.Context(), lab.Options{Name: fmt.Sprint("differential-", os.Getpid()), Nodes: make([]lab.Agent, 2)})
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			if dir, err := os.MkdirTemp("", "keelson-differential-"); err == nil && cluster.SaveLogs(dir) == nil {
				t.Logf("the logs are in %s", dir)
			}
		}
		must(t, cluster.Down())
	})
	sleep := []string{"sleep", "3600"}
	for name, config := range map[string]registry.Config{
		"cases/entrypoint:1":    {Entrypoint: []string{"sleep"}, Cmd: []string{"3600"}, WorkingDir: "/tmp"},
		"cases/numeric-user:1":  {Cmd: sleep, User: "1234"},
		"cases/named-user:1":    {Cmd: sleep, User: "nobody"},
		"cases/named-user:2":    {Cmd: sleep, User: "nobody", WorkingDir: "/tmp"},
		"cases/unknown-user:1":  {Cmd: sleep, User: "ghost"},
		"cases/update:2":        {Cmd: sleep, Env: []string{"VERSION=2"}},
		"cases/untagged:latest": {Cmd: sleep, Env: []string{"VERSION=latest"}},
		"private/allowed:1":     {Cmd: sleep, Env: []string{"VERSION=private"}},
		"private/refused:1":     {Cmd: sleep},
	} {
		_, err := cluster.PushImage(name, config)
		must(t, err)
	}
	stock, keelson = startSide(t, cluster, 0, lab.Stock), startSide(t, cluster, 1, lab.Keelson)
	for _, s := range []*side{stock, keelson} {
		must(t, s.node.WaitReady(t.Context()))
		must(t, s.awaitObjects(t.Context()))
	}
	return stock, keelson
}

func startSide(t *testing.T, cluster *lab.Cluster, index int, kind lab.Kind) *side {
	const socket = "/run/criproxy.sock"
	ctx, node := t.Context(), cluster.Nodes[index]
	s := &side{
		kind: kind, cluster: cluster, node: node, versions: map[string][]*v1.Pod{}, events: map[string]sets.Set[string]{},
		names: names{
			namespace: "on-" + string(kind), node: node.Name, nodeIP: node.IP,
			podCIDR: node.PodCIDR, serviceIP: fmt.Sprint("10.96.1.", index+1),
		},
	}
	s.cases = parseCases(t, s.names.fill(podsYAML))
	must(t, cluster.Apply(ctx, s.names.fill(objectsYAML)))
	for _, file := range []string{"/mnt/shared/file", "/mnt/local/file", "/mnt/claimed/file", "/mnt/scratch/file"} {
		must(t, node.WriteFile(ctx, file, "from "+file+"\n", 0o644))
	}

	var err error
	s.proxy, err = criproxy.Start(node.Path(socket), node.Path(lab.RuntimeSocket))
	must(t, err)
	t.Cleanup(func() { must(t, s.proxy.Close()) })
	must(t, node.Start(ctx, lab.Agent{Kind: kind, NoProxy: true, Flags: []string{"--container-runtime-endpoint=unix://" + socket}}))

	core, all := cluster.Client.CoreV1(), metav1.ListOptions{ResourceVersion: "0"}
	pods, err := core.Pods(s.names.namespace).Watch(ctx, all)
	must(t, err)
	s.follow(t, pods)
	events, err := core.Events(s.names.namespace).Watch(ctx, all)
	must(t, err)
	s.follow(t, events)
	return s
}

// awaitObjects waits for the controllers' part of testdata/objects.yaml.
func (s *side) awaitObjects(ctx context.Context) error {
	core, namespace := s.cluster.Client.CoreV1(), s.names.namespace
	err := wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		_, noAccount := core.ServiceAccounts(namespace).Get(ctx, "default", metav1.GetOptions{})
		_, noCA := core.ConfigMaps(namespace).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
		claims, err := core.PersistentVolumeClaims(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return false, err
		}
		ready := noAccount == nil && noCA == nil
		for _, claim := range claims.Items {
			ready = ready && claim.Status.Phase == v1.ClaimBound
		}
		return ready, nil
	})
	if err != nil {
		return fmt.Errorf("wait for the service account, CA and claims of %s: %w", namespace, err)
	}
	return nil
}

// follow records what a watch delivers until the test ends.
func (s *side) follow(t *testing.T, w watch.Interface) {
	done := make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for update := range w.ResultChan() {
			s.mu.Lock()
			switch object := update.Object.(type) {
			case *v1.Pod:
				s.versions[object.Name] = append(s.versions[object.Name], object)
			case *v1.Event:
				if name := object.InvolvedObject.Name; counts(object) {
					s.events[name] = s.events[name].Clone().Insert(object.Type + " " + object.Reason)
				}
			}
			s.mu.Unlock()
		}
		if t.Context().Err() == nil {
			t.Errorf("a watch of %s ended early", s.names.namespace)
		}
	}()
}

// counts reports whether an event is a node agent's about a pod, and not the luck of one run:
// on a busy machine, stock complains of its caches and of the authorizer's before they catch up.
func counts(event *v1.Event) bool {
	for _, race := range []string{"cache: timed out waiting", "no relationship found", `" not registered`} {
		if strings.Contains(event.Message, race) {
			return false
		}
	}
	return event.InvolvedObject.Kind == "Pod" && event.Source.Host != ""
}

// final returns a case's pod as it stands, or nil, its events, and whether it has settled.
func (s *side) final(c podCase) (pod *v1.Pod, events sets.Set[string], settled bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, version := range s.versions[c.Name] {
		if reached := c.reached(version); reached || !settled || !c.Loops {
			pod, settled = version, reached
		}
	}
	events = s.events[c.Name]
	for _, reason := range c.Events {
		settled = settled && events.HasAny(v1.EventTypeNormal+" "+reason, v1.EventTypeWarning+" "+reason)
	}
	return pod, events, settled
}

// run sends a case's pod, and returns when it has settled or ctx ends.
func (s *side) run(ctx context.Context, c podCase) error {
	pods := s.cluster.Client.CoreV1().Pods(s.names.namespace)
	if _, err := pods.Create(ctx, c.pod(s.node.Name), metav1.CreateOptions{}); err != nil {
		return err
	}
	await := func(c podCase) bool {
		return wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
			_, _, settled := s.final(c)
			return settled, nil
		}) == nil
	}
	var err error
	switch {
	case c.Then == nil || !await(podCase{Name: c.Name}):
	case c.Then.Delete:
		err = pods.Delete(ctx, c.Name, metav1.DeleteOptions{})
	default:
		_, err = pods.Patch(ctx, c.Name, types.StrategicMergePatchType, c.Then.Patch, metav1.PatchOptions{}, c.Then.Subresource...)
	}
	if err == nil {
		await(c) // the comparison reports a pod that has not settled
	}
	return err
}
