package node

import (
	"context"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/wake"
)

// register creates the Node unless it exists, and retries until that succeeds. It returns false if ctx ends first.
//
// As in stock, this happens once per start. A Node that is deleted later is not recreated, because autoscalers and
// operators delete it to retire the machine.
func (n *Node) register(ctx context.Context) bool {
	if !*n.cfg.RegisterNode {
		slog.Info("registerNode is false; the Node must be created by someone else", "node", n.cfg.NodeName)
		return true
	}
	n.startup.registrationBegan()
	for backoff := wake.Backoff(initialRetryDelay, maxRetryDelay); ; {
		err := n.createIfAbsent(ctx)
		n.api.reportWrite(ctx, "Node registration", err)
		if err == nil {
			return true
		}
		if !wake.Sleep(ctx, backoff.Step(), nil) {
			return false
		}
	}
}

func (n *Node) createIfAbsent(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Get first, so that this also works for a node that is not allowed to create its Node.
	if _, err := n.api.nodes.Get(ctx, n.cfg.NodeName, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	n.ensureRelease(ctx)
	now := time.Now()
	node := n.desiredNode(n.newNode(), n.snapshot(), now)
	stampHeartbeat(node, now)
	_, err := n.api.nodes.Create(ctx, node, metav1.CreateOptions{})
	switch {
	case err == nil:
		slog.Info("Registered the Node", "node", node.Name)
		n.startup.nodeCreated(node)
		n.recordTransitions(&v1.Node{}, node)
	case !apierrors.IsAlreadyExists(err):
		return err
	}
	return nil
}
