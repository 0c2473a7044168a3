package main

import (
	"context"
	"errors"
	"time"

	"keelson/test/harness/labtest"
)

const (
	maxPods = 100
	// absence is how long the runtime is watched with no agent. The node would turn NotReady after 50 s.
	absence = 40 * time.Second
)

// A span is a stretch of time.
type span struct{ from, to time.Time }

func (s span) has(t time.Time) bool { return !t.Before(s.from) && t.Before(s.to) }

// fill starts all pods at once, and measures the agent on the full node.
func (c *candidate) fill(ctx context.Context) error {
	pods := several(c.pods, c.plainPod)
	if !c.isAgent() {
		return c.startAndRemove(ctx, burst, burstDeletion, pods...)
	}

	var filling, resting, emptying span
	// Each of these spans has a pause at its end, which takes in what the agent had put off.
	during := func(s *span, do func() error) func() error {
		return func() error {
			s.from = time.Now()
			err := errors.Join(do(), labtest.Sleep(ctx, settle))
			s.to = time.Now()
			return err
		}
	}
	var cpu meter
	for _, step := range []func() error{
		func() error { return labtest.Sleep(ctx, settle) },
		func() error { return c.readMemory(emptyMemory) },
		func() (err error) { cpu, err = c.meterAgent(); return err },
		during(&filling, func() error {
			return c.profiled(ctx, "burst", 10*time.Second, func() error { return c.start(ctx, burst, pods...) })
		}),
		func() error {
			used, _, err := cpu.read()
			c.figures.add(burstCPU, used.Seconds())
			return err
		},
		func() (err error) { resting, err = c.watchIdle(ctx); return err },
		func() error { return c.timeRestart(ctx) },
		func() error { return c.api.Undisturbed(pods) },
		during(&emptying, func() error { return c.remove(ctx, burstDeletion, pods...) }),
	} {
		if err := step(); err != nil {
			return err
		}
	}
	requests, err := c.api.Cluster.Requests()
	if err != nil {
		return err
	}
	return countRequests(requests, c.figures, c.pods, resting, filling, emptying)
}

// watchIdle measures the agent and the runtime at rest, and then the runtime alone with the same pods.
func (c *candidate) watchIdle(ctx context.Context) (resting span, err error) {
	scraper, err := c.newScraper()
	if err != nil {
		return resting, err
	}
	defer scraper.client.CloseIdleConnections()
	// A first scrape is not counted: it opens the connections, and finds no cache warm.
	if err := errors.Join(scraper.scrape(ctx, 0), labtest.Sleep(ctx, settle)); err != nil {
		return resting, err
	}
	agent, agentErr := c.meterAgent()
	runtime, runtimeErr := c.meterRuntime()
	if err := errors.Join(agentErr, runtimeErr); err != nil {
		return resting, err
	}
	resting.from = time.Now()
	if err := c.profiled(ctx, "idle", c.idle, func() error {
		for since := time.Duration(0); since < c.idle; since += time.Second {
			if since%scrapeEvery == scrapeEvery-settle {
				if err := scraper.scrape(ctx, c.pods); err != nil {
					return err
				}
			}
			if err := errors.Join(c.readMemory(fullMemory), labtest.Sleep(ctx, time.Until(resting.from.Add(since+time.Second)))); err != nil {
				return err
			}
		}
		return nil
	}); err != nil {
		return resting, err
	}
	resting.to = time.Now()
	_, own, agentErr := agent.read()
	_, with, runtimeErr := runtime.read()
	if err := errors.Join(agentErr, runtimeErr, c.node.Stop(ctx), runtime.reset(), labtest.Sleep(ctx, absence)); err != nil {
		return resting, err
	}
	_, without, err := runtime.read()
	c.figures.add(idleCPU, own)
	c.figures.add(runtimeCPU, without)
	c.figures.add(addedCPU, with-without)
	return resting, errors.Join(err, c.node.Start(ctx, c.agent), c.startAndRemove(ctx, none, none, c.plainPod()), labtest.Sleep(ctx, settle))
}

// timeRestart times from SIGTERM until the next agent has made a new pod Ready.
func (c *candidate) timeRestart(ctx context.Context) error {
	pod := c.plainPod()
	if err := c.time(ctx, restart, func(ctx context.Context) error {
		if err := c.node.Restart(ctx); err != nil {
			return err
		}
		return c.Start(ctx, pod)
	}); err != nil {
		return err
	}
	return errors.Join(c.remove(ctx, none, pod), labtest.Sleep(ctx, settle))
}
