package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"keelson/test/bench/cpu"
	"keelson/test/bench/scale/simulated"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	// The limits are out of the way at both sizes, so that no work is put off or dropped.
	agentConfig = `{containerRuntimeEndpoint: "unix://` + socket + `", maxPods: 1100, ` +
		`kubeAPIQPS: 2000, kubeAPIBurst: 4000, eventRecordQPS: 2000, eventBurst: 4000}`
	// idleWindow holds one of the agent's relists.
	idleWindow  = 30 * time.Second
	waitTimeout = 3 * time.Minute
)

// A round is the life of one agent.
type round struct {
	pods    int
	idle    bool
	profile string
}

type bench struct {
	node    *lab.Node
	client  *kubernetes.Clientset
	runtime *simulated.Runtime
	agent   process
	// waves counts those so far, to name their pods.
	waves int
}

// play starts an agent on the empty node, measures it, and leaves the node empty.
func (b *bench) play(ctx context.Context, r round, into samples) error {
	if err := b.node.Start(ctx, lab.Agent{Kind: lab.Keelson, Config: agentConfig}); err != nil {
		return err
	}
	if err := b.node.WaitReady(ctx); err != nil {
		return err
	}
	pid, _ := b.node.PID("keelson") // If it has exited, the first reading fails.
	b.agent = process(pid)
	// What only the first pod costs would flatter the ratio.
	if err := b.measure(ctx, round{pods: 1}, samples{}); err != nil {
		return err
	}
	group, during := errgroup.WithContext(ctx)
	done := make(chan struct{})
	if r.profile != "" {
		group.Go(func() error { return b.profileCPU(during, r.profile, done) })
	}
	group.Go(func() error {
		defer close(done)
		return b.measure(during, r, into)
	})
	return errors.Join(group.Wait(), b.node.Stop(ctx))
}

// measure fills the node and empties it.
func (b *bench) measure(ctx context.Context, r round, into samples) error {
	var waves []wave
	for left := r.pods; left > 0; left -= few {
		b.waves++
		waves = append(waves, wave{name: fmt.Sprint("wave-", b.waves), pods: min(left, few)})
	}
	rest := func() error {
		if !r.idle {
			return nil
		}
		return labtest.Sleep(ctx, idleWindow)
	}
	steps := []func() error{
		rest,
		func() error { return b.eachWave(ctx, waves, b.create) },
		rest,
		func() error { return b.saveProfile(ctx, r.profile, "heap.pprof", "heap", "gc", "1") },
		func() error { return errors.Join(b.eachWave(ctx, waves, b.remove), b.awaitEmpty(ctx)) },
	}
	var spent []usage
	for _, step := range steps {
		before, beforeErr := b.usage()
		stepErr := step()
		after, afterErr := b.usage()
		if err := errors.Join(beforeErr, stepErr, afterErr); err != nil {
			return err
		}
		spent = append(spent, usage{after.cpu - before.cpu, after.resident - before.resident, after.calls - before.calls})
	}
	empty, start, full, deletion := spent[0], spent[1], spent[2], spent[4]
	add := func(f figure, total float64) { into[f] = append(into[f], total/float64(r.pods)) }
	add(startCPU, start.cpu.Seconds()*1e3)
	add(deleteCPU, deletion.cpu.Seconds()*1e3)
	add(memory, float64(start.resident)/1024)
	add(calls, float64(start.calls+deletion.calls))
	if r.idle {
		add(idleCPU, (full.cpu-empty.cpu).Seconds()*1e6/idleWindow.Seconds())
	}
	return nil
}

type usage struct {
	cpu             time.Duration
	resident, calls int64
}

func (b *bench) usage() (usage, error) {
	used, cpuErr := cpu.Time(int(b.agent))
	resident, err := b.agent.resident()
	return usage{used, resident, b.runtime.Calls()}, errors.Join(cpuErr, err)
}

// eachWave lets the agent finish with each wave, events included, before the next.
func (b *bench) eachWave(ctx context.Context, waves []wave, do func(context.Context, wave) error) error {
	for _, w := range waves {
		if err := do(ctx, w); err != nil {
			return err
		}
		if err := b.agent.settle(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) awaitEmpty(ctx context.Context) error {
	err := wait.PollUntilContextTimeout(ctx, 50*time.Millisecond, 30*time.Second, true, func(context.Context) (bool, error) { return b.runtime.Pods() == 0, nil })
	if err != nil {
		return fmt.Errorf("%d pods are left in the runtime: %w", b.runtime.Pods(), err)
	}
	return nil
}

// profileCPU saves one profile after another, since the length of each must be named beforehand. pprof merges them.
func (b *bench) profileCPU(ctx context.Context, dir string, done <-chan struct{}) error {
	for i := 1; ; i++ {
		if err := b.saveProfile(ctx, dir, fmt.Sprintf("cpu-%02d.pprof", i), "profile", "seconds", "5"); err != nil {
			return err
		}
		select {
		case <-done:
			return nil
		default:
		}
	}
}

// saveProfile does nothing without a folder.
func (b *bench) saveProfile(ctx context.Context, dir, file, kind, param, value string) error {
	if dir == "" {
		return nil
	}
	data, err := b.client.RESTClient().Get().AbsPath("/api/v1/nodes", b.node.Name, "proxy/debug/pprof", kind).Param(param, value).DoRaw(ctx)
	if err != nil {
		return fmt.Errorf("fetch %s: %w", file, err)
	}
	return errors.Join(os.MkdirAll(dir, 0o755), os.WriteFile(filepath.Join(dir, file), data, 0o644))
}
