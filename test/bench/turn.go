package main

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"keelson/test/lab"
)

const (
	namespace = "default"
	maxPods   = 100
	// rest is how long an agent is left alone before its memory is read.
	rest = 2 * time.Second
)

// figures are one agent's samples: times in seconds, memory in MiB.
type figures struct {
	start, deletion, edit, idleMemory, loadedMemory []float64
	volumeStart                                     []float64
}

type bench struct {
	sizes
	cluster *lab.Cluster
	node    *lab.Node
	api     corev1.PodInterface
	names   atomic.Int64
}

// turn starts an agent on the empty node, measures it, and leaves the node empty.
func (b *bench) turn(ctx context.Context, kind lab.Kind, withEdit bool, into *figures) error {
	agent := lab.Agent{Kind: kind, Config: fmt.Sprintf("{kubeAPIQPS: %d, kubeAPIBurst: %d}", b.qps, 2*b.qps)}
	for _, step := range []func() error{
		func() error { return b.node.Start(ctx, agent) },
		func() error { return b.node.WaitReady(ctx) },
		// The first pod is not counted: it waits for the agent's start, and for the image.
		func() error { return b.timeLife(ctx, &figures{}) },
		func() error { return b.readMemory(ctx, &into.idleMemory) },
		func() error { return b.latencies(ctx, withEdit, into) },
		func() error { return b.underLoad(ctx, into) },
		func() error { return b.withVolumes(ctx, into) },
		func() error { return b.node.Stop(ctx) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// latencies times pods one by one. A ConfigMap edit, which is mostly waiting, is timed meanwhile.
func (b *bench) latencies(ctx context.Context, withEdit bool, into *figures) error {
	var reader *v1.Pod
	if withEdit {
		var err error
		if reader, err = b.startReader(ctx); err != nil {
			return err
		}
	}
	group, during := errgroup.WithContext(ctx)
	if withEdit {
		group.Go(func() error { return b.timeEdit(during, reader, into) })
	}
	group.Go(func() error {
		for i := range b.samples {
			// Stock looks at its runtime once a second. Without this, every pod would arrive at the same point of that beat.
			if err := sleep(during, time.Second*time.Duration(i)/time.Duration(b.samples)); err != nil {
				return err
			}
			if err := b.timeLife(during, into); err != nil {
				return err
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil || !withEdit {
		return err
	}
	_, err := b.remove(ctx, reader)
	return err
}

func (b *bench) timeLife(ctx context.Context, into *figures) error {
	pod, started, err := b.start(ctx, b.newPod())
	if err != nil {
		return err
	}
	deleted, err := b.remove(ctx, pod)
	into.start, into.deletion = append(into.start, started.Seconds()), append(into.deletion, deleted.Seconds())
	return err
}

func (b *bench) underLoad(ctx context.Context, into *figures) error {
	pods := make([]*v1.Pod, b.pods)
	forEach := func(do func(ctx context.Context, i int) error) error {
		group, ctx := errgroup.WithContext(ctx)
		for i := range pods {
			group.Go(func() error { return do(ctx, i) })
		}
		return group.Wait()
	}
	if err := forEach(func(ctx context.Context, i int) (err error) {
		pods[i], _, err = b.start(ctx, b.newPod())
		return err
	}); err != nil {
		return err
	}
	if err := b.readMemory(ctx, &into.loadedMemory); err != nil {
		return err
	}
	return forEach(func(ctx context.Context, i int) error {
		_, err := b.remove(ctx, pods[i])
		return err
	})
}

func (b *bench) logTail() string {
	text, err := b.node.Log()
	if err != nil {
		return err.Error()
	}
	lines := strings.Split(text, "\n")
	return strings.Join(lines[max(len(lines)-20, 0):], "\n")
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
