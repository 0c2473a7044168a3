package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
)

// A result is one proxy's figures at one size. A zero was not measured.
type result struct {
	start           time.Duration
	startCutShort   bool // start is the limit, which the true figure exceeds
	change          time.Duration
	connect, direct time.Duration
	resident, peak  int // KiB
}

// measure returns the figures that it got, even with an error.
func (r *rig) measure(ctx context.Context, p proxy) (got result, err error) {
	defer func() { err = errors.Join(err, r.stopProxy(ctx)) }()
	var starts []time.Duration
	// Three starts, where they are cheap.
	for begun := time.Now(); len(starts) < 3 && (len(starts) == 0 || time.Since(begun) < 6*time.Second); {
		if err := r.step(ctx, "empty the kernel", r.reset); err != nil {
			return got, err
		}
		if err := r.step(ctx, "start", func(ctx context.Context) error {
			took, err := r.coldStart(ctx, p)
			starts = append(starts, took)
			return err
		}); err != nil {
			if errors.Is(err, context.DeadlineExceeded) {
				got.start, got.startCutShort = starts[len(starts)-1], true
			}
			return got, err
		}
	}
	got.start = median(starts)
	if err := r.step(ctx, "wait for the first sync", func(ctx context.Context) error { return r.awaitSynced(ctx, p) }); err != nil {
		return got, err
	}
	if err := r.step(ctx, "change endpoints", func(ctx context.Context) (err error) {
		got.change, err = r.changeTime(ctx, p)
		return err
	}); err != nil {
		return got, err
	}
	return got, r.step(ctx, "connect", func(ctx context.Context) (err error) {
		if got.connect, got.direct, err = r.connectTimes(ctx); err == nil {
			got.resident, got.peak, err = r.memory()
		}
		return err
	})
}

func median(all []time.Duration) time.Duration { return slices.Sorted(slices.Values(all))[len(all)/2] }

// pause waits between two looks: a fiftieth of the time so far, so that looking takes little from the proxy.
func pause(since time.Time) { time.Sleep(max(time.Since(since)/50, 250*time.Microsecond)) }

// coldStart times a start on an empty kernel. Calling every Service takes as long as a quick start
// does, so the clock stops when a sample of them answers. Then all are called, and any that does
// not answer at the first try moves the end to when it does. With an error, the time is a lower bound.
func (r *rig) coldStart(ctx context.Context, p proxy) (took time.Duration, err error) {
	const glance = 2 * time.Millisecond // a handshake is done by the time connect() returns
	if done, err := r.try(ctx, 20*time.Millisecond, r.services.all[0].address()); err != nil {
		return 0, err
	} else if done.Failure == "" {
		return 0, errors.New("a Service answers on a kernel that should be empty")
	}
	if err := r.startProxy(ctx, p); err != nil {
		return 0, err
	}
	start := time.Now()
	// callEach returns once each has answered, and moves the end past any that kept it waiting.
	callEach := func(left []service, connectLimit time.Duration) error {
		for missed := false; len(left) > 0; {
			batch := left[:min(len(left), 500)]
			if missed {
				batch = left[:1]
			}
			done, err := r.try(ctx, connectLimit, addressesOf(batch)...)
			if err := errors.Join(err, checkAll(batch, done.Replies)); err != nil {
				return err
			}
			if left = left[len(done.Replies):]; missed || done.Failure != "" {
				took = time.Since(start)
			}
			if missed = done.Failure != ""; missed {
				if _, err := r.proxyPID(); err != nil {
					return err
				}
				pause(start)
			}
		}
		return nil
	}
	if err := callEach(r.services.spread(10), glance); err != nil {
		return took, err
	}
	took = time.Since(start)
	err = callEach(r.services.all, 2*time.Second)
	return took, err
}

func addressesOf(services []service) (addresses []netip.AddrPort) {
	for _, s := range services {
		addresses = append(addresses, s.address())
	}
	return addresses
}

func checkAll(called []service, replies []reply) error {
	for i, r := range replies {
		if err := called[i].check(r); err != nil {
			return err
		}
	}
	return nil
}

// awaitSynced waits until the proxy is healthy, which in eBPF mode comes after the first replies,
// and sees that it is in the mode that it was asked for.
func (r *rig) awaitSynced(ctx context.Context, p proxy) error {
	get := func(url string) (string, error) {
		client := r.node.HTTP(nil)
		client.Timeout = replyLimit
		response, err := client.Get(url)
		if err != nil {
			return "", err
		}
		defer func() { _ = response.Body.Close() }()
		if response.StatusCode != http.StatusOK {
			return "", fmt.Errorf("%s: %s", url, response.Status)
		}
		body, err := io.ReadAll(response.Body)
		return string(body), err
	}
	for ; ; time.Sleep(50 * time.Millisecond) {
		_, healthErr := get("http://127.0.0.1:10256/healthz")
		mode, modeErr := get("http://127.0.0.1:10249/proxyMode")
		if healthErr == nil && modeErr == nil {
			if mode != p.mode() {
				return fmt.Errorf("the proxy is in mode %q", mode)
			}
			return nil
		}
		if _, err := r.proxyPID(); err != nil || ctx.Err() != nil {
			return errors.Join(err, ctx.Err(), healthErr, modeErr)
		}
	}
}

// changeTime returns the median time from the start of one EndpointSlice's write to the first reply
// that shows it. The write replaces all five addresses, so that the first call after the new rules
// sees it, and not one call in five.
func (r *rig) changeTime(ctx context.Context, p proxy) (time.Duration, error) {
	rest := 200 * time.Millisecond
	if p.isStock() {
		rest += time.Second // kube-proxy's minSyncPeriod, which is not what is being measured
	}
	var times []time.Duration
	for begun := time.Now(); len(times) < 5 || time.Since(begun) < 4*time.Second; {
		time.Sleep(rest)
		const stride = 7919 // a prime, to visit Services all over the list
		took, err := r.change(ctx, r.services.all[(len(times)+1)*stride%len(r.services.all)])
		if err != nil {
			return 0, err
		}
		times = append(times, took)
	}
	return median(times), nil
}

func (r *rig) change(ctx context.Context, s service) (time.Duration, error) {
	start := time.Now()
	if err := r.services.swap(ctx, s); err != nil {
		return 0, err
	}
	for ; ; pause(start) {
		replies, err := r.callAll(ctx, s.address())
		if err != nil {
			return 0, err
		}
		if s.other().check(replies[0]) == nil {
			return time.Since(start), nil
		}
		if err := s.check(replies[0]); err != nil {
			return 0, err
		}
	}
}

// connectTimes returns the median times to connect to Services, and straight to their endpoints.
// The two kinds alternate, since the machine's speed drifts by more than they differ.
func (r *rig) connectTimes(ctx context.Context) (through, direct time.Duration, err error) {
	if _, err := r.node.Run(ctx, "conntrack", "-F"); err != nil {
		return 0, 0, err
	}
	services := r.services.spread(3000)
	var addresses []netip.AddrPort
	for i, s := range services {
		addresses = append(addresses, s.address(), netip.AddrPortFrom(s.endpoints()[i%endpointsEach], backendPort))
	}
	replies, err := r.callAll(ctx, addresses...)
	if err != nil {
		return 0, 0, err
	}
	var throughs, directs []time.Duration
	for i, s := range services {
		first, second := replies[2*i], replies[2*i+1]
		if err := errors.Join(s.check(first), s.check(second)); err != nil {
			return 0, 0, err
		}
		throughs, directs = append(throughs, first.Connect), append(directs, second.Connect)
	}
	return median(throughs), median(directs), nil
}

// memory returns the proxy's resident and peak sizes in KiB, without its children or the kernel's share.
func (r *rig) memory() (resident, peak int, err error) {
	pid, err := r.proxyPID()
	if err != nil {
		return 0, 0, err
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	for field, value := range map[string]*int{"VmRSS:": &resident, "VmHWM:": &peak} {
		_, rest, _ := strings.Cut(string(status), field)
		_, scanErr := fmt.Sscan(rest, value)
		err = errors.Join(err, scanErr)
	}
	return resident, peak, err
}
