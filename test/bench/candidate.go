package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/bench/apipods"
	"keelson/test/bench/floor"
	"keelson/test/harness/lab"
)

const (
	// waitTimeout limits each wait.
	waitTimeout = 4 * time.Minute
	// settle is how long an agent is given to finish what it does after a pod is Ready or gone.
	settle = 3 * time.Second
)

// A runner is a way to run pods. Each method returns when the outcome is known.
type runner interface {
	Start(ctx context.Context, pods ...*v1.Pod) error
	AwaitExit(ctx context.Context, pod *v1.Pod) error
	Remove(ctx context.Context, pods ...*v1.Pod) error
	Sweep(ctx context.Context, pods ...*v1.Pod) error
}

// A candidate is an agent, or the floor, on its node.
type candidate struct {
	options
	runner
	name    string
	agent   lab.Agent // zero for the floor
	api     *apipods.Runner
	node    *lab.Node
	runtime rt.RuntimeServiceClient
	figures *figures
	named   int
}

func newCandidate(ctx context.Context, o options, name string, api *apipods.Runner, node *lab.Node) (*candidate, error) {
	connection, err := grpc.NewClient("unix://"+node.Path(lab.RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	c := &candidate{options: o, runner: api, name: name, api: api, node: node, runtime: rt.NewRuntimeServiceClient(connection), figures: &figures{}}
	if name == theFloor {
		c.runner, err = floor.New(ctx, node, connection)
		return c, err
	}
	kind, version, _ := strings.Cut(name, "-")
	c.agent = lab.Agent{Kind: lab.Kind(kind), Version: version, Config: fmt.Sprintf("{kubeAPIQPS: %d, kubeAPIBurst: %d}", o.qps, 2*o.qps)}
	return c, nil
}

func (c *candidate) isAgent() bool { return c.agent.Kind != lab.None }

// partNames lists the parts of a round.
func partNames() []string { return []string{"start", "init", "exit", "edit", "full", "csi"} }

// runRound starts the agent on its empty node, measures it, and leaves the node empty.
func (c *candidate) runRound(ctx context.Context, round int) error {
	if c.isAgent() {
		if err := c.node.Start(ctx, c.agent); err != nil {
			return err
		}
		if err := c.node.WaitReady(ctx); err != nil {
			return err
		}
	}
	// The first pods are not counted: they wait for the agent's start, and for the images.
	if err := c.startAndRemove(ctx, none, none, c.plainPod(), c.slowPod()); err != nil {
		return err
	}
	awaitEdit := func() error { return nil }
	for _, part := range []struct {
		name    string
		applies bool
		measure func(context.Context) error
	}{
		// An edit takes stock over a minute, nearly all of it waiting, so it runs beside the next three.
		{"edit", c.isAgent() && round == 0, func(ctx context.Context) (err error) {
			awaitEdit, err = c.beginEdit(ctx)
			return err
		}},
		{"start", true, c.timeStarts},
		{"init", true, c.timeSlowStarts},
		{"exit", true, c.timeExits},
		{"edit", true, func(context.Context) error { return awaitEdit() }},
		{"full", true, c.fill},
		{"csi", c.isAgent() && round == c.rounds-1, c.withVolumes},
	} {
		if part.applies && slices.Contains(c.parts, part.name) {
			if err := part.measure(ctx); err != nil {
				return fmt.Errorf("%s: %w", part.name, err)
			}
		}
	}
	if c.name == keelson && round == c.rounds-1 {
		if err := c.saveLog(); err != nil {
			return err
		}
	}
	return c.node.Stop(ctx)
}

// time adds a sample of how long something takes.
func (c *candidate) time(ctx context.Context, figure figure, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	began := time.Now()
	err := do(ctx)
	if err == nil {
		c.figures.add(figure, time.Since(began).Seconds())
	}
	return err
}

func (c *candidate) logTail() string {
	if !c.isAgent() {
		return ""
	}
	text, err := c.node.Log()
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(text, "\n")
	return "its log ends:\n" + strings.Join(lines[max(len(lines)-20, 0):], "\n")
}
