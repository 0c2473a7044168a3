package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// The agents' files on a node. Node.Start writes the two configurations afresh.
const (
	KubeletKubeconfig = "/etc/kubernetes/kubelet.conf"
	KubeletConfigFile = "/var/lib/kubelet/config.yaml"
	ProxyConfigFile   = "/var/lib/kube-proxy/config.conf"
)

// A Kind says whose agent a node runs.
type Kind string

// The kinds of agent.
const (
	None    Kind = ""
	Keelson Kind = "keelson"
	Stock   Kind = "stock"
)

// An Agent describes what runs pods and Services on a node.
type Agent struct {
	Kind        Kind
	Program     string   // Keelson's absolute path, as the node sees it; the default is the checkout's bin/keelson
	Version     string   // stock's release, which must be installed, if it is not the control plane's
	Flags       []string // for the kubelet half, after the usual ones
	Config      string   // YAML whose top-level fields replace those of the lab's KubeletConfiguration
	ProxyConfig string   // the same for its KubeProxyConfiguration, such as "mode: nftables"
	NoProxy     bool     // run the kubelet half alone
}

// agentDaemons names the daemons that an agent may consist of.
func agentDaemons() []string { return []string{"keelson", "kubelet", "kube-proxy"} }

// commands returns the command line of each of the agent's daemons.
func (a Agent) commands(n *Node) (map[string][]string, error) {
	flags := []string{"--kubeconfig", KubeletKubeconfig, "--config", KubeletConfigFile, "--node-ip", n.IP}
	switch a.Kind {
	case Keelson:
		if !a.NoProxy {
			flags = append(flags, "--proxy-config", ProxyConfigFile)
		}
		if n.cluster.bridge {
			flags = append(flags, "--pod-network=bridge")
		}
		program := cmp.Or(a.Program, filepath.Join(n.cluster.checkout, "bin/keelson"))
		return map[string][]string{"keelson": slices.Concat([]string{program}, flags, a.Flags)}, nil
	case Stock:
		release := n.cluster.Cache
		release.Version = cmp.Or(a.Version, release.Version)
		commands := map[string][]string{"kubelet": slices.Concat([]string{release.Find("kubelet")}, flags, a.Flags)}
		if !a.NoProxy {
			commands["kube-proxy"] = []string{release.Find("kube-proxy"), "--config", ProxyConfigFile, "--hostname-override", n.Name}
		}
		return commands, nil
	}
	return nil, fmt.Errorf("agent %q: want %s or %s", a.Kind, Keelson, Stock)
}

// override replaces top-level fields of a YAML document.
func override(document, changes string) (string, error) {
	var fields, changed map[string]json.RawMessage
	if err := errors.Join(yaml.Unmarshal([]byte(document), &fields), yaml.Unmarshal([]byte(changes), &changed)); err != nil {
		return "", err
	}
	maps.Copy(fields, changed)
	text, err := yaml.Marshal(fields)
	return string(text), err
}

// Start starts an agent on a node that has none running. It does not wait for the node to be Ready.
func (n *Node) Start(ctx context.Context, a Agent) error {
	if len(n.PIDs()) > 0 {
		return fmt.Errorf("%s already runs an agent: stop it first", n.Name)
	}
	commands, err := a.commands(n)
	if err != nil {
		return err
	}
	for path, documents := range map[string][2]string{KubeletConfigFile: {n.cluster.kubeletConfig(), a.Config}, ProxyConfigFile: {proxyConfig, a.ProxyConfig}} {
		text, err := override(documents[0], documents[1])
		if err != nil {
			return fmt.Errorf("change %s: %w", path, err)
		}
		if err := os.WriteFile(n.home+path, []byte(text), 0o644); err != nil {
			return err
		}
	}
	text, err := json.Marshal(a)
	if err := errors.Join(err, os.WriteFile(filepath.Join(n.home, "agent.json"), text, 0o644)); err != nil {
		return err
	}
	var daemons errgroup.Group
	for daemon, command := range commands {
		daemons.Go(func() error { return n.StartDaemon(ctx, daemon, command...) })
	}
	return daemons.Wait()
}

// Agent returns the agent that the node last started, or the zero Agent.
func (n *Node) Agent() Agent {
	var a Agent
	if text, err := os.ReadFile(filepath.Join(n.home, "agent.json")); err != nil || json.Unmarshal(text, &a) != nil {
		return Agent{}
	}
	return a
}

// Stop ends the node's agent with SIGTERM, and waits. Its pods keep running.
func (n *Node) Stop(ctx context.Context) error { return n.signal(ctx, syscall.SIGTERM) }

// Kill ends the node's agent with SIGKILL, and waits. Its pods keep running.
func (n *Node) Kill(ctx context.Context) error { return n.signal(ctx, syscall.SIGKILL) }

func (n *Node) signal(ctx context.Context, signal syscall.Signal) error {
	var daemons errgroup.Group
	for _, daemon := range agentDaemons() {
		daemons.Go(func() error { return n.StopDaemon(ctx, daemon, signal) })
	}
	return daemons.Wait()
}

// Restart stops the node's agent if it runs, and starts it as it was last started.
func (n *Node) Restart(ctx context.Context) error {
	if err := n.Stop(ctx); err != nil {
		return err
	}
	return n.Start(ctx, n.Agent())
}

// PIDs returns the agent's running processes, as the caller's /proc knows them: one for Keelson, two for stock.
func (n *Node) PIDs() []int {
	var pids []int
	for _, daemon := range agentDaemons() {
		if pid, running := n.PID(daemon); running {
			pids = append(pids, pid)
		}
	}
	return pids
}

// Log returns all that Keelson, or on a stock node the kubelet, has logged over all its starts.
func (n *Node) Log() (string, error) {
	daemon := "keelson"
	if n.Agent().Kind == Stock {
		daemon = "kubelet"
	}
	text, err := os.ReadFile(n.LogFile(daemon))
	return string(text), err
}

// WaitReady waits until the Node object is Ready, and has lost the taints that say otherwise.
// Just after a restart, that may still be what the agent before reported.
func (n *Node) WaitReady(ctx context.Context) error {
	commands, err := n.Agent().commands(n)
	if err != nil {
		return err
	}
	return n.await(ctx, "the node to be Ready", slices.Sorted(maps.Keys(commands)), func(ctx context.Context) error {
		node, err := n.cluster.Client.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		i := slices.IndexFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady })
		if i < 0 {
			return errors.New("it has no Ready condition")
		}
		if ready := node.Status.Conditions[i]; ready.Status != v1.ConditionTrue {
			return fmt.Errorf("%s: %s", ready.Reason, ready.Message)
		}
		for _, taint := range node.Spec.Taints {
			if taint.Key == v1.TaintNodeNotReady || taint.Key == v1.TaintNodeUnreachable {
				return fmt.Errorf("it has the taint %s", taint.Key)
			}
		}
		return nil
	})
}
