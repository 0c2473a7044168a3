package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/bench/proc"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	otherName, otherVersion = "kube-network-policies", "v1.1.1"
	// settleTime lets a process finish its first lists.
	settleTime  = 20 * time.Second
	connections = 5000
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

func (r *rig) withOther(ctx context.Context, program string) (_ figures, err error) {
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
	return r.measure(ctx, otherName, true)
}

func (r *rig) measure(ctx context.Context, daemon string, enforces bool) (f figures, err error) {
	if err := labtest.Sleep(ctx, settleTime); err != nil {
		return f, err
	}
	if enforces {
		f.policyChange, err = r.timeChanges(ctx, func(allow bool) error {
			port := map[bool]int32{true: labtest.PeerPort, false: 1}[allow]
			_, err := r.Client.NetworkingV1().NetworkPolicies("default").Update(ctx, policy("default", "server", "client", port), metav1.UpdateOptions{})
			return err
		})
		if err != nil {
			return f, fmt.Errorf("change a policy: %w", err)
		}
		f.peerChange, err = r.timeChanges(ctx, func(allow bool) error {
			patch := fmt.Sprintf(`{"metadata": {"labels": {"app": %q}}}`, map[bool]string{true: "client", false: "other"}[allow])
			_, err := r.Client.CoreV1().Pods("default").Patch(ctx, "client", types.MergePatchType, []byte(patch), metav1.PatchOptions{})
			return err
		})
		if err != nil {
			return f, fmt.Errorf("change a peer: %w", err)
		}
	}
	pid, running := r.node.PID(daemon)
	if !running {
		return f, errors.New("it has exited")
	}
	if f.memory, err = proc.MiB(fmt.Sprintf("/proc/%d/status", pid), "VmRSS"); err != nil {
		return f, err
	}
	var times []float64
	err = r.Hub.InNetwork(func() error {
		for range connections {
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
	if err == nil {
		f.connection = median(times)
	}
	return f, err
}

func (r *rig) connects(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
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
