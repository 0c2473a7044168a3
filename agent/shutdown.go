package agent

import (
	"context"
	"errors"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/node"
	"keelson/agent/pod"
	"keelson/systemd/shutdown"
)

func (b *builder) gracefulShutdown() error {
	inhibitor, err := shutdown.New(&b.cfg.KubeletConfiguration, b.cfg.RootDir, stoppingNode{b}, b.metrics)
	if inhibitor != nil {
		b.run(inhibitor.Run)
	}
	return err
}

// stoppingNode is the agent as a shutdown needs it. Controllers and alerts match on its reasons and messages.
type stoppingNode struct{ *builder }

func (s stoppingNode) SetShuttingDown(down bool) {
	s.node.SetShuttingDown(down)
	event := "The machine is shutting down."
	if down {
		s.pool.RejectNewPods("NodeShutdown", "Pod was rejected as the node is shutting down.")
	} else {
		s.pool.RejectNewPods("", "")
		event = "The machine's shutdown was cancelled."
	}
	s.node.Event(v1.EventTypeNormal, "Shutdown", event)
}

func (s stoppingNode) Pods() []*v1.Pod { return s.pool.Active() }

func (s stoppingNode) Stop(ctx context.Context, p *v1.Pod, grace time.Duration) error {
	const message = "Pod was terminated in response to imminent node shutdown."
	return s.pool.Evict(ctx, p.UID, pod.Eviction{Reason: "Terminated", Message: message, Disruption: message, Grace: grace})
}

func (s stoppingNode) Flush(ctx context.Context) error {
	if s.client == nil {
		return nil
	}
	return errors.Join(s.pool.Flush(ctx), s.node.Await(ctx, func(stored *v1.Node) bool { return node.Condition(stored, v1.NodeReady).Status != v1.ConditionTrue }))
}
