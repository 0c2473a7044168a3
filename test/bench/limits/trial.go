package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/test/bench/apipods"
	"keelson/test/bench/proc"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	// restingStarts is how many starts are timed at rest.
	restingStarts = 3
	// Both agents measure volumes this often in place of once a minute, so that a case sees several walks.
	config = "volumeStatsAggPeriod: 5s"
)

// A trial is one load on one agent, which is started for it so that it inherits no other's growth.
type trial struct {
	api  *apipods.Runner
	node *lab.Node
	kind lab.Kind
	name string
	// waitTimeout limits each wait for the agent.
	waitTimeout time.Duration
	// others counts the pods that were started beside the load.
	others int
	// inodes is the size of the tree that was prepared.
	inodes uint64
}

func (t *trial) run(ctx context.Context, l load) (r result, err error) {
	if l.prepare != nil {
		if err := l.prepare(t, ctx); err != nil {
			return r, err
		}
	}
	if err := t.node.Start(ctx, lab.Agent{Kind: t.kind, Config: config}); err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, t.node.Kill(context.WithoutCancel(ctx))) }()
	if err := t.awaitAgent(ctx); err != nil {
		return r, err
	}
	// The first start is not counted: it waits for the agent's own.
	for i := range restingStarts + 1 {
		took, err := t.startOther(ctx)
		if err != nil {
			return r, err
		} else if i > 0 {
			r.atRest = append(r.atRest, took)
		}
	}
	pids := t.node.PIDs()
	if r.rest, err = restingLevel(pids); err != nil {
		return r, err
	}

	loaded, done := context.WithCancel(ctx)
	var beside errgroup.Group
	beside.Go(func() error {
		for ; loaded.Err() == nil; time.Sleep(5 * time.Millisecond) {
			open, err := descriptors(pids)
			if err != nil {
				return err
			}
			r.peak.descriptors = max(r.peak.descriptors, open)
		}
		return nil
	})
	beside.Go(func() error {
		for {
			took, err := t.startOther(ctx)
			if r.underLoad = append(r.underLoad, took); err != nil || labtest.Sleep(loaded, time.Second) != nil {
				return err
			}
		}
	})
	began := time.Now()
	r.unfinished = l.apply(t, ctx)
	r.took = time.Since(began)
	done()
	err = beside.Wait()
	for _, pid := range pids {
		peak, unread := proc.MiB(fmt.Sprintf("/proc/%d/status", pid), "VmHWM")
		r.peak.mebibytes, err = r.peak.mebibytes+peak, cmp.Or(err, unread)
	}
	return r, cmp.Or(err, ctx.Err())
}

// awaitAgent waits until the agent serves figures, and pods can be created.
func (t *trial) awaitAgent(ctx context.Context) error {
	if err := t.node.WaitReady(ctx); err != nil {
		return err
	}
	return t.poll(ctx, "the agent and the default account", func(ctx context.Context) bool {
		_, noAccount := t.api.Cluster.Client.CoreV1().ServiceAccounts(apipods.Namespace).Get(ctx, "default", metav1.GetOptions{})
		_, silent := t.summary(ctx)
		return noAccount == nil && silent == nil
	})
}

// startOther times an ordinary pod from its creation to Ready. The agent removes it in the background.
func (t *trial) startOther(ctx context.Context) (time.Duration, error) {
	t.others++
	pod := t.pod(v1.Container{Name: "app", Image: lab.Pause})
	pod.Name = fmt.Sprint(t.name, "-other-", t.others)
	ctx, cancel := context.WithTimeout(ctx, t.waitTimeout)
	defer cancel()
	began := time.Now()
	if err := t.api.Start(ctx, pod); err != nil {
		return 0, err
	}
	took := time.Since(began)
	return took, t.api.Cluster.Client.CoreV1().Pods(apipods.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})
}

// restingLevel also has the kernel forget the processes' peaks of memory so far.
func restingLevel(pids []int) (rest level, err error) {
	// The last pod's removal takes a few descriptors, which are not the resting level's.
	time.Sleep(time.Second)
	for _, pid := range pids {
		resident, unread := proc.MiB(fmt.Sprintf("/proc/%d/status", pid), "VmRSS")
		rest.mebibytes += resident
		err = errors.Join(err, unread, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0))
	}
	open, unread := descriptors(pids)
	rest.descriptors = open
	return rest, errors.Join(err, unread)
}

func descriptors(pids []int) (total float64, _ error) {
	for _, pid := range pids {
		open, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
		if err != nil {
			return 0, fmt.Errorf("the agent has gone: %w", err)
		}
		total += float64(len(open))
	}
	return total, nil
}

func (t *trial) poll(ctx context.Context, what string, met func(context.Context) bool) error {
	err := wait.PollUntilContextTimeout(ctx, 500*time.Millisecond, t.waitTimeout, true, func(ctx context.Context) (bool, error) { return met(ctx), nil })
	if err != nil {
		return fmt.Errorf("wait for %s: %w", what, err)
	}
	return nil
}
