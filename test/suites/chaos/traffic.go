package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

const requestInterval = 200 * time.Millisecond

// sourcePorts hands out ports in turn, so that none comes up again for ten minutes. A request that
// found no rules leaves a conntrack entry, which for two minutes would swallow another from its port.
type sourcePorts struct{ used atomic.Int64 }

func (p *sourcePorts) next() int { return 11000 + int(p.used.Add(1)%19000) }

// dialFrom opens connections from a host or, if path is set, from that network namespace on it.
func dialFrom(host *lab.Host, path string, ports *sourcePorts) traffic.Dial {
	return func(ctx context.Context, network, address string) (conn net.Conn, err error) {
		err = host.InNetwork(func() (err error) {
			if path != "" {
				there, err := os.Open(path)
				if err != nil {
					return err
				}
				if err := errors.Join(unix.Setns(int(there.Fd()), unix.CLONE_NEWNET), there.Close()); err != nil {
					return err
				}
			}
			conn, err = (&net.Dialer{LocalAddr: &net.TCPAddr{Port: ports.next()}}).DialContext(ctx, network, address)
			return err
		})
		return conn, err
	}
}

// addStreams prepares the three ways in which requests meet a node's rules, and waits until each works.
func (r *run) addStreams(ctx context.Context, n *node, service *v1.Service, ports *sourcePorts) error {
	inPod, err := n.networkOf(ctx, n.steady[0])
	if err != nil {
		return err
	}
	nodePort := net.JoinHostPort(n.IP, fmt.Sprint(service.Spec.Ports[0].NodePort))
	n.streams = []*stream{
		{name: "from " + n.Name, dial: dialFrom(&n.Host, "", ports), address: addressOf(service)},
		{name: "from a pod on " + n.Name, dial: dialFrom(&n.Host, inPod, ports), address: addressOf(service)},
		{name: "to the NodePort of " + n.Name, dial: dialFrom(r.cluster.Hub, "", ports), address: nodePort},
	}
	for _, s := range n.streams {
		if err := awaitAnswer(ctx, s.dial, s.address); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

func addressOf(service *v1.Service) string {
	return net.JoinHostPort(service.Spec.ClusterIP, fmt.Sprint(labtest.PeerPort))
}

func awaitAnswer(ctx context.Context, dial traffic.Dial, address string) error {
	return eventually(ctx, "an answer from "+address, func() error {
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		_, err := traffic.Ask(ctx, dial, address)
		return err
	})
}

// A stream makes requests at a steady rate, each on a new connection.
//
// A failure is excused in one case: the request began after a flush of the rules on this stream's node
// was announced, and before any request that began after that flush had been answered.
type stream struct {
	name    string
	dial    traffic.Dial
	address string

	// inFlight is held for reading by each request that would not be excused.
	inFlight sync.RWMutex
	// gap is nil while the rules are known to work.
	gap atomic.Pointer[gap]
}

type gap struct {
	began time.Time
	// flushed is set once the rules are gone.
	flushed atomic.Bool
}

func (s *stream) send(ctx context.Context, b *results) {
	var requests sync.WaitGroup
	defer requests.Wait()
	for labtest.Sleep(ctx, requestInterval) == nil {
		requests.Go(func() { s.request(context.WithoutCancel(ctx), b) })
	}
}

func (s *stream) request(ctx context.Context, b *results) {
	s.inFlight.RLock()
	open := s.gap.Load()
	if open == nil {
		defer s.inFlight.RUnlock()
	} else {
		s.inFlight.RUnlock()
	}
	began, provesRepair := time.Now(), open != nil && open.flushed.Load()
	switch _, err := traffic.Ask(ctx, s.dial, s.address); {
	case err == nil:
		b.count(answered, 1)
		if provesRepair && s.gap.CompareAndSwap(open, nil) {
			b.gap(time.Since(open.began))
		}
	case open != nil:
		b.count(excused, 1)
	default:
		b.count(failed, 1)
		b.problem(fmt.Errorf("a request %s, begun at %s, failed: %w", s.name, began.Format("15:04:05.000"), err))
	}
}

// announceFlush first lets the requests under way end, so that the flush excuses none of them.
func (s *stream) announceFlush() *gap {
	s.inFlight.Lock()
	defer s.inFlight.Unlock()
	open := &gap{began: time.Now()}
	s.gap.Store(open)
	return open
}
