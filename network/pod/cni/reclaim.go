package cni

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/wake"
)

const (
	releaseTimeout = time.Minute
	// networkPoll is the retry period while the runtime is unreachable or has loaded no network.
	networkPoll = 5 * time.Second
	// maxAssumed is how often in a row a runtime may fail to name its networks. CRI-O can fail once by being slow.
	maxAssumed = 3
)

// A Reclaimer releases the addresses of sandboxes that the runtime no longer has.
//
// The runtime does not list a sandbox that it is still creating. So a sandbox counts as gone only if it is missing
// from two lists that are further apart than RunPodSandbox can last, or from one list if its files were written
// before the machine booted.
type Reclaimer struct {
	runtime Runtime
	state   string
	period  time.Duration
	// booted is the earliest boot time computed so far, so that a step of the clock cannot make a new lease look old.
	booted time.Time
	// missing holds when each attachment's sandbox was first missing from a list.
	missing  map[attachmentID]time.Time
	versions versionRunner
}

// NewReclaimer returns a Reclaimer. longestStart is the timeout of a RunPodSandbox call.
func NewReclaimer(runtime Runtime, longestStart time.Duration) *Reclaimer {
	return &Reclaimer{runtime: runtime, state: stateDir, period: longestStart + longestStart/4, booted: bootTime()}
}

func bootTime() time.Time {
	var up unix.Timespec
	now := time.Now().Round(0)
	if unix.ClockGettime(unix.CLOCK_BOOTTIME, &up) != nil {
		return time.Time{}
	}
	return now.Add(-time.Duration(up.Nano()))
}

// Run looks for leaks at once and then periodically, until ctx ends or the runtime proves not to name its networks.
func (r *Reclaimer) Run(ctx context.Context) error {
	var reported string
	for assumed := 0; ; {
		layout, err := locateNetworks(ctx, r.runtime, &r.versions)
		if err == nil && !layout.Assumed {
			assumed = 0
		}
		pause := r.period
		if layout.Assumed {
			if assumed++; assumed == maxAssumed {
				slog.Info("The runtime does not name its CNI networks, so leaked addresses are left to it")
				return nil
			}
		} else if err != nil || len(layout.networks) == 0 {
			pause = min(pause, networkPoll) // the node's Ready condition reports both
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
	found := allocations{}
	for _, network := range layout.networks {
		if network.DisableGC {
			continue
		}
		if err := found.read(r.state, network, records); err != nil {
			return err
		}
	}
	leaked, err := r.leaked(ctx, found, r.period+layout.overrun)
	var released []string
	for _, key := range leaked {
		call, cancel := context.WithTimeout(ctx, releaseTimeout)
		if failure := found[key].release(call, plugins, layout.network(key.network), key); failure == nil {
			released = append(released, fmt.Sprintf("%.12s", key.id))
			delete(r.missing, key)
		} else if err == nil {
			err = fmt.Errorf("DEL of sandbox %s on network %q: %w", key.id, key.network, failure)
		}
		cancel()
	}
	if len(released) > 0 {
		slog.Info("Reclaimed the addresses of sandboxes that the runtime no longer has", "count", len(released), "first", released[:min(len(released), 10)])
	}
	return err
}

// leaked returns the attachments whose sandboxes are gone, given the longest time for which a new one is not listed. It
// lists the sandboxes, so it must be called after the disk was read.
func (r *Reclaimer) leaked(ctx context.Context, found allocations, unlisted time.Duration) (leaked []attachmentID, err error) {
	if len(found) == 0 {
		r.missing = nil
		return nil, nil
	}
	listedAt := time.Now()
	sandboxes, err := listSandboxes(ctx, r.runtime)
	if err != nil {
		return nil, fmt.Errorf("list the sandboxes: %w", err)
	}
	if booted := bootTime(); booted.Before(r.booted) {
		r.booted = booted
	}
	missing := map[attachmentID]time.Time{}
	for key, a := range found {
		if _, listed := sandboxes[key.id]; listed {
			continue
		}
		missing[key] = cmp.Or(r.missing[key], time.Now())
		// An empty lease may belong to a sandbox that is being created, unless it is from before the boot.
		if a.written.Before(r.booted) || key.id != "" && listedAt.Sub(missing[key]) >= unlisted {
			leaked = append(leaked, key)
		}
	}
	r.missing = missing
	return leaked, nil
}
