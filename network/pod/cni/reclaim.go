package cni

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"time"

	"golang.org/x/sys/unix"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

const (
	releaseTimeout = time.Minute
	// networkPoll is the wait for a runtime that is away, or has loaded no network.
	networkPoll = 5 * time.Second
)

// A Reclaimer takes back the addresses of sandboxes that the runtime has forgotten.
//
// The runtime does not list a sandbox that it is still creating. So a holder counts as gone
// only if it is missing from two lists that no one RunPodSandbox can span, or from one
// if its files were written before the machine booted.
type Reclaimer struct {
	runtime Runtime
	state   string
	wait    time.Duration
	// booted is the earliest that the boot has appeared to be, so that a step of
	// the clock cannot make a new lease look old.
	booted time.Time
	// missing holds when each holder was first found missing.
	missing map[holder]time.Time
}

// NewReclaimer takes the longest that a RunPodSandbox call can last.
func NewReclaimer(runtime Runtime, longestStart time.Duration) *Reclaimer {
	return &Reclaimer{runtime: runtime, state: stateDir, wait: longestStart + longestStart/4, booted: bootTime()}
}

func bootTime() time.Time {
	var up unix.Timespec
	now := time.Now().Round(0)
	if unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) != nil {
		return time.Time{}
	}
	return now.Add(-time.Duration(up.Nano()))
}

// Run looks for leaks at once, and then once in each wait, until ctx ends.
func (r *Reclaimer) Run(ctx context.Context) error {
	var reported string
	for {
		layout, err := Locate(ctx, r.runtime)
		if layout.Assumed {
			slog.Info("The runtime does not name its CNI networks, so leaked addresses are left to it")
			return nil
		}
		pause := r.wait
		if err != nil || len(layout.networks) == 0 {
			pause = min(pause, networkPoll) // the node's condition tells of both
		} else if err := r.sweep(ctx, layout); err == nil {
			reported = ""
		} else if ctx.Err() == nil && err.Error() != reported {
			reported = err.Error()
			slog.Warn("Cannot reclaim leaked pod addresses; will retry", "err", err)
		}
		if !wake.Sleep(ctx, pause, nil) {
			return nil
		}
	}
}

func (r *Reclaimer) sweep(ctx context.Context, layout Layout) error {
	plugins := layout.plugins(r.state)
	records, err := plugins.GetCachedAttachments("")
	if err != nil {
		return err
	}
	held := map[holder]*holding{}
	for _, network := range layout.networks {
		if network.DisableGC {
			continue
		}
		found, err := holdings(r.state, network, records)
		if err != nil {
			return err
		}
		maps.Copy(held, found)
	}
	leaked, err := r.leaked(ctx, held)
	var released []string
	for _, who := range leaked {
		call, cancel := context.WithTimeout(ctx, releaseTimeout)
		if failure := held[who].release(call, plugins, layout.network(who.network), who); failure == nil {
			released = append(released, fmt.Sprintf("%.12s", who.id))
			delete(r.missing, who)
		} else if err == nil {
			err = fmt.Errorf("DEL of sandbox %s on network %q: %w", who.id, who.network, failure)
		}
		cancel()
	}
	if len(released) > 0 {
		slog.Info("Reclaimed the addresses of sandboxes that the runtime no longer has", "count", len(released), "first", released[:min(len(released), 10)])
	}
	return err
}

// leaked lists the sandboxes, which must happen after the disk was read, and returns the holders that are gone.
func (r *Reclaimer) leaked(ctx context.Context, held map[holder]*holding) (leaked []holder, err error) {
	if len(held) == 0 {
		r.missing = nil
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	asked := time.Now()
	reply, err := r.runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{})
	if err != nil {
		return nil, fmt.Errorf("list the sandboxes: %w", err)
	}
	listed := map[string]bool{}
	for _, sandbox := range reply.GetItems() {
		listed[sandbox.GetId()] = true
	}
	if booted := bootTime(); booted.Before(r.booted) {
		r.booted = booted
	}
	missing := map[holder]time.Time{}
	for who, h := range held {
		if listed[who.id] {
			continue
		}
		since, known := r.missing[who]
		if !known {
			since = time.Now()
		}
		missing[who] = since
		// An empty lease could be anybody's, unless nothing that wrote it can still be running.
		if h.written.Before(r.booted) || who.id != "" && asked.Sub(since) >= r.wait {
			leaked = append(leaked, who)
		}
	}
	r.missing = missing
	return leaked, nil
}
