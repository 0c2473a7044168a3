package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/labtest"
)

const (
	namespace = metav1.NamespaceDefault
	// steadyApp names the Service that takes the traffic, and labels its pods.
	steadyApp = "steady"
)

// A node is one of the two machines. They differ in the proxy's mode.
type node struct {
	*lab.Node
	mode string
	// steady holds the pods that last for the whole run, as they were when first Ready.
	steady  []*v1.Pod
	streams []*stream
	// killLock is held to kill the agent, and to keep it from being killed.
	killLock sync.Mutex
	faultLog
	tally tally
	made  atomic.Int64
	// competingWriter is the writer of the Node in each contest.
	competingWriter *writer

	// reloading guards foreign, the script that made the foreign rules which the node has now.
	reloading sync.Mutex
	foreign   string

	startThings []string
	startJumps  map[string]int
	startLevel  level
}

func (n *node) start(ctx context.Context) error {
	return n.Start(ctx, lab.Agent{Kind: lab.Keelson, ProxyConfig: "mode: " + n.mode})
}

func (n *node) sh(ctx context.Context, script string) (string, error) {
	return n.Run(ctx, "sh", "-ec", script)
}

// withRuntime talks to the node's containerd, past the agent.
func (n *node) withRuntime(use func(rt.RuntimeServiceClient) error) error {
	conn, err := grpc.NewClient("unix://"+n.Path(lab.RuntimeSocket), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	return errors.Join(use(rt.NewRuntimeServiceClient(conn)), conn.Close())
}

// networkOf returns the path of a pod's network namespace.
func (n *node) networkOf(ctx context.Context, pod *v1.Pod) (string, error) {
	var info struct{ PID int }
	err := n.withRuntime(func(runtime rt.RuntimeServiceClient) error {
		list, err := runtime.ListPodSandbox(ctx, &rt.ListPodSandboxRequest{Filter: &rt.PodSandboxFilter{LabelSelector: map[string]string{"io.kubernetes.pod.uid": string(pod.UID)}}})
		if err != nil || len(list.GetItems()) != 1 {
			return errors.Join(err, fmt.Errorf("pod %s has %d sandboxes", pod.Name, len(list.GetItems())))
		}
		status, err := runtime.PodSandboxStatus(ctx, &rt.PodSandboxStatusRequest{PodSandboxId: list.GetItems()[0].GetId(), Verbose: true})
		if err != nil {
			return err
		}
		return json.Unmarshal([]byte(status.GetInfo()["info"]), &info)
	})
	return n.Path(fmt.Sprintf("/proc/%d/ns/net", info.PID)), err
}

func (r *run) setUp(ctx context.Context) error {
	for i, mode := range []string{"iptables", "nftables"} {
		r.nodes = append(r.nodes, &node{Node: r.cluster.Nodes[i], mode: mode, tally: tally{runs: map[string]int{}, restarts: map[string]int{}, failedPods: map[string]int{}}})
	}
	// Or one node's rules would serve the requests that the other's let through.
	if _, err := r.cluster.Hub.Run(ctx, "ip", "route", "replace", "blackhole", sandbox.ServiceCIDR); err != nil {
		return err
	}
	if err := labtest.PushPeer(ctx, r.cluster); err != nil {
		return err
	}
	spec := newService(steadyApp)
	spec.Spec.Type = v1.ServiceTypeNodePort
	service, err := r.cluster.Client.CoreV1().Services(namespace).Create(ctx, spec, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	if err := r.eachNode(ctx, r.setUpNode); err != nil {
		return err
	}
	ports := new(sourcePorts)
	return r.eachNode(ctx, func(ctx context.Context, n *node) error { return r.addStreams(ctx, n, service, ports) })
}

func (r *run) setUpNode(ctx context.Context, n *node) error {
	if err := n.Confine(ctx, lab.Limits{Disk: 512 << 20, Inodes: 40000}); err != nil {
		return err
	}
	// The tables and built-in chains that foreign rules bring stay behind, and must not count as leaks.
	if err := errors.Join(n.addForeign(ctx, byIptables+inOwnChains+inSharedChains), n.removeForeign(ctx)); err != nil {
		return err
	}
	if err := n.start(ctx); err != nil {
		return err
	}
	if err := n.WaitReady(ctx); err != nil {
		return err
	}
	for _, role := range []string{"fixed", "moving"} {
		pod := newPod(role+"-"+n.Name, n, server())
		pod.Labels["app"] = steadyApp
		pod.Spec.Tolerations = []v1.Toleration{{Operator: v1.TolerationOpExists}}
		ready, err := r.startPod(ctx, pod)
		if err != nil {
			return err
		}
		n.steady = append(n.steady, ready)
	}
	return nil
}
