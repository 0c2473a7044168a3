package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod"
	"keelson/internal/kube"
	"keelson/systemd/shutdown"
)

func (a *Agent) wireShutdown() error {
	inhibitor, err := shutdown.New(&a.cfg.KubeletConfiguration, a.cfg.RootDir, stoppingNode{a}, a.metrics)
	if inhibitor != nil {
		a.parts = append(a.parts, inhibitor.Run)
	}
	return err
}

// stoppingNode is the agent as a shutdown needs it. Controllers and alerts match on its reasons and messages.
type stoppingNode struct{ *Agent }

func (s stoppingNode) SetShuttingDown(down bool) {
	s.node.SetShuttingDown(down)
	event := "The machine is shutting down."
	if down {
		s.pods.pool.Refuse("NodeShutdown", "Pod was rejected as the node is shutting down.")
	} else {
		s.pods.pool.Refuse("", "")
		event = "The machine's shutdown was cancelled."
	}
	s.events.Event(kube.NodeReference(s.cfg.NodeName), v1.EventTypeNormal, "Shutdown", event)
}

func (s stoppingNode) Pods() []*v1.Pod { return s.pods.pool.Active() }

func (s stoppingNode) Stop(ctx context.Context, p *v1.Pod, grace time.Duration) error {
	const message = "Pod was terminated in response to imminent node shutdown."
	return s.pods.pool.Evict(ctx, p.UID, pod.Eviction{Reason: "Terminated", Message: message, Disruption: message, Grace: grace})
}

func (s stoppingNode) Flush(ctx context.Context) error {
	if s.client == nil {
		return nil
	}
	return errors.Join(s.pods.pool.Flush(ctx), s.node.Await(ctx, func(stored *v1.Node) bool { return readyCondition(stored).Status != v1.ConditionTrue }))
}

func readyCondition(node *v1.Node) v1.NodeCondition {
	for _, c := range node.Status.Conditions {
		if c.Type == v1.NodeReady {
			return c
		}
	}
	return v1.NodeCondition{}
}

// Healthy fails while news from the runtime does not reach the pods.
func (a *Agent) Healthy() error { return a.pods.healthy() }

// Status returns a few words for the service manager.
func (a *Agent) Status() string {
	state := "Ready"
	if c := readyCondition(a.node.Current()); c.Status != v1.ConditionTrue {
		state = "NotReady (" + c.Message + ")"
	}
	select {
	case <-a.node.Synced():
	default:
		state += ", waiting for the API server"
	}
	return fmt.Sprintf("%s; pods: %d", state, len(a.pods.pool.Active()))
}
