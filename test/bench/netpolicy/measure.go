package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"keelson/test/bench/proc"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	otherName, otherVersion = "kube-network-policies", "v1.1.1"
	// settleTime lets a process finish its first lists.
	settleTime = 20 * time.Second
	// restTime lets Keelson return to rest after a restart.
	restTime = 3 * time.Second
	// denialTime is how long a connection may take before it counts as denied.
	denialTime         = 500 * time.Millisecond
	connections, turns = 10_000, 5
)

// figures are in the units that the report names.
type figures struct{ policyChange, peerChange, connection, memory float64 }

func agent(enforce bool) lab.Agent {
	return lab.Agent{Kind: lab.Keelson, Flags: []string{fmt.Sprint("--network-policy=", enforce)}}
}

func (r *rig) restart(ctx context.Context, enforce bool) error {
	if err := r.node.Stop(ctx); err != nil {
		return err
	}
	return r.node.Start(ctx, agent(enforce))
}

func (r *rig) withKeelson(ctx context.Context, enforce bool) (figures, error) {
	if err := r.restart(ctx, enforce); err != nil {
		return figures{}, err
	}
	return r.measure(ctx, "keelson", enforce)
}

func (r *rig) withOther(ctx context.Context, program string) (f figures, err error) {
	const path = "/etc/kubernetes/admin.conf"
	kubeconfig, err := r.Kubeconfig("admin", "system:masters")
	if err := errors.Join(err, r.restart(ctx, false), r.node.WriteFile(ctx, path, string(kubeconfig), 0o600)); err != nil {
		return figures{}, err
	}
	// Without this expression it cannot write its table. The rule in its place queues the same packets of the measured pod.
	if _, err := r.node.Run(ctx, "unshare", "--net", "nft", "add table inet t; add chain inet t c; add rule inet t c queue num 1"); err != nil {
		fmt.Printf("The kernel has no nft_queue, so an iptables rule feeds the queue of %s\n", otherName)
		address, _, _ := net.SplitHostPort(r.server)
		if _, err := r.node.Run(ctx, "iptables", "-w", "-t", "mangle", "-A", "POSTROUTING", "-d", address,
			"-m", "conntrack", "--ctstate", "NEW", "-j", "NFQUEUE", "--queue-num", "100", "--queue-bypass"); err != nil {
			return figures{}, err
		}
	}
	if err := r.node.StartDaemon(ctx, otherName, program, "--kubeconfig", path, "--hostname-override", r.node.Name, "--nfqueue-id=100", "--disable-nri"); err != nil {
		return figures{}, err
	}
	defer func() { err = errors.Join(err, r.node.StopDaemon(ctx, otherName, syscall.SIGKILL)) }()
	if f, err = r.measure(ctx, otherName, true); err != nil {
		return f, err
	}
	times, err := r.timeConnections(connections)
	if err == nil {
		f.connection = median(times)
	}
	return f, err
}

func (r *rig) measure(ctx context.Context, daemon string, enforces bool) (f figures, err error) {
	if err := labtest.Sleep(ctx, settleTime); err != nil {
		return f, err
	}
	timePolicy, timePeer := r.timeChanges, r.timeChanges
	if !enforces {
		timePolicy = r.timeEvents(r.Client.NetworkingV1().NetworkPolicies("default").Watch)
		timePeer = r.timeEvents(r.Client.CoreV1().Pods("default").Watch)
	}
	f.policyChange, err = timePolicy(ctx, func(allow bool) error {
		port := map[bool]int32{true: labtest.PeerPort, false: 1}[allow]
		_, err := r.Client.NetworkingV1().NetworkPolicies("default").Update(ctx, policy("default", "server", "client", port), metav1.UpdateOptions{})
		return err
	})
	if err != nil {
		return f, fmt.Errorf("change a policy: %w", err)
	}
	f.peerChange, err = timePeer(ctx, func(allow bool) error {
		patch := fmt.Sprintf(`{"metadata": {"labels": {"app": %q}}}`, map[bool]string{true: "client", false: "other"}[allow])
		_, err := r.Client.CoreV1().Pods("default").Patch(ctx, "client", types.MergePatchType, []byte(patch), metav1.PatchOptions{})
		return err
	})
	if err != nil {
		return f, fmt.Errorf("change a peer: %w", err)
	}
	pid, running := r.node.PID(daemon)
	if !running {
		return f, errors.New("it has exited")
	}
	f.memory, err = proc.MiB(fmt.Sprintf("/proc/%d/status", pid), "VmRSS")
	return f, err
}

// compareConnections returns the cost of a connection with no table and with Keelson's. They take turns, since the
// machine's own speed drifts by more than the difference.
func (r *rig) compareConnections(ctx context.Context) (none, own float64, err error) {
	times := map[bool][]float64{}
	for turn := range 2 * turns {
		enforce := turn%2 == 1
		if err := r.restart(ctx, enforce); err != nil {
			return 0, 0, err
		}
		err := poll(ctx, func() bool {
			tables, err := r.node.Run(ctx, "nft", "list", "tables")
			return err == nil && strings.Contains(tables, "keelson-policy") == enforce
		})
		if err := errors.Join(err, labtest.Sleep(ctx, restTime)); err != nil {
			return 0, 0, err
		}
		some, err := r.timeConnections(connections / turns)
		if err != nil {
			return 0, 0, err
		}
		times[enforce] = append(times[enforce], some...)
	}
	return median(times[false]), median(times[true]), nil
}

func (r *rig) timeConnections(count int) (times []float64, err error) {
	err = r.Hub.InNetwork(func() error {
		for range count {
			began := time.Now()
			conn, err := net.DialTimeout("tcp", r.server, waitTimeout)
			if err != nil {
				return err
			}
			times = append(times, float64(time.Since(began))/float64(time.Microsecond))
			if err := errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close()); err != nil {
				return err
			}
		}
		return nil
	})
	return times, err
}

// timeEvents is timeChanges until a bare watch has the change, which no enforcer can beat.
func (r *rig) timeEvents(open func(context.Context, metav1.ListOptions) (watch.Interface, error)) func(context.Context, func(bool) error) (float64, error) {
	return func(ctx context.Context, change func(allow bool) error) (float64, error) {
		w, err := open(ctx, metav1.ListOptions{})
		if err != nil {
			return 0, err
		}
		defer w.Stop()
		awaitChange := func() error {
			for event := range w.ResultChan() {
				if event.Type == watch.Modified {
					return nil
				}
			}
			return errors.New("the watch has ended")
		}
		var times []float64
		for range r.samples {
			if err := change(false); err != nil {
				return 0, err
			}
			if err := errors.Join(awaitChange(), labtest.Sleep(ctx, denialTime)); err != nil {
				return 0, err
			}
			var group errgroup.Group
			began := time.Now()
			group.Go(func() error {
				err := change(true)
				if err != nil {
					w.Stop()
				}
				return err
			})
			err := awaitChange()
			times = append(times, float64(time.Since(began))/float64(time.Millisecond))
			if err := errors.Join(err, group.Wait()); err != nil {
				return 0, err
			}
		}
		return median(times), nil
	}
}

func (r *rig) connects(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, denialTime)
	defer cancel()
	conn, err := r.Hub.Dial(ctx, "tcp", r.server)
	return err == nil && conn.Close() == nil
}

// timeChanges times from the request that allows the client to its first connection. It tries one each millisecond.
func (r *rig) timeChanges(ctx context.Context, change func(allow bool) error) (float64, error) {
	var times []float64
	for range r.samples {
		if err := errors.Join(change(false), poll(ctx, func() bool { return !r.connects(ctx) })); err != nil {
			return 0, fmt.Errorf("deny the client: %w", err)
		}
		trying, stop := context.WithTimeout(ctx, waitTimeout)
		var group sync.WaitGroup
		var first sync.Once
		var took time.Duration
		var err error
		began := time.Now()
		group.Go(func() { err = change(true) })
		for labtest.Sleep(trying, time.Millisecond) == nil {
			group.Go(func() {
				if r.connects(trying) {
					first.Do(func() { took = time.Since(began) })
					stop()
				}
			})
		}
		stop()
		if group.Wait(); err != nil || took == 0 {
			return 0, errors.Join(errors.New("the client was not let through"), err)
		}
		times = append(times, float64(took)/float64(time.Millisecond))
	}
	return median(times), nil
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}
