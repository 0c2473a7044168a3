package node

import (
	"context"
	"log/slog"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/kube"
	"keelson/internal/wake"
)

// register creates the Node unless it exists, and reports whether to go on.
//
// As in stock, this happens once for each start. A Node that is deleted later
// stays deleted, which is how autoscalers and operators retire a machine.
func (n *Node) register(ctx context.Context) bool {
	if !*n.cfg.RegisterNode {
		slog.Info("registerNode is false; the Node must be created by someone else", "node", n.cfg.NodeName)
		return true
	}
	for delay := time.Duration(0); ; {
		err := n.createIfAbsent(ctx)
		n.api.reportWrite(ctx, "Node registration", err)
		if err == nil {
			return true
		}
		if delay = longer(delay, maxRetryDelay); !wake.Sleep(ctx, delay, nil) {
			return false
		}
	}
}

func (n *Node) createIfAbsent(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	// Reading first also serves a node that may not create its Node.
	if _, err := n.api.nodes.Get(ctx, n.cfg.NodeName, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		return err
	}
	now := time.Now()
	node := n.describe(n.newNode(), n.known(), now)
	stampHeartbeat(node, now)
	_, err := n.api.nodes.Create(ctx, node, metav1.CreateOptions{})
	switch {
	case err == nil:
		slog.Info("Registered the Node", "node", node.Name)
		n.announce(&v1.Node{}, node)
	case !apierrors.IsAlreadyExists(err):
		return err
	}
	return nil
}

// watch follows the Node, which is all of that kind that a node may read.
func (n *Node) watch(ctx context.Context) {
	var lastRefusal string
	mirror := kube.NewCache(n.api.nodes, kube.CacheOptions[*v1.Node]{
		FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, n.cfg.NodeName).String(),
		OnChange:      n.observe,
		OfflineStore:  n.api.shelf,
		OnError: func(err error) {
			if n.api.reached(err) && err.Error() != lastRefusal {
				lastRefusal = err.Error()
				slog.Error("The API server refuses a request; retrying", "task", "watch the Node", "err", err)
			}
		},
	})
	// A mirror retries for ever, so it ends only with ctx.
	_ = mirror.Run(ctx)
}

func (n *Node) observe(before, after *v1.Node) {
	if after == nil {
		slog.Warn("The Node was deleted; restart Keelson to register it again", "node", n.cfg.NodeName)
		n.update(func(*facts) { n.gone = true })
		return
	}
	n.update(func(f *facts) {
		n.watched, n.gone = after, false
		if readyThisBoot(after, f.machine) {
			f.awaitProxy = false
		}
	})
	n.noteStored(func() {})
	n.synced.open()
	switch was := before != nil && before.Spec.Unschedulable; {
	case after.Spec.Unschedulable && !was:
		n.statusEvent("NodeNotSchedulable")
	case was && !after.Spec.Unschedulable:
		n.statusEvent("NodeSchedulable")
	}
}

// existing returns the watched Node, or nil if there is none at present.
func (n *Node) existing() *v1.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.gone {
		return nil
	}
	return n.watched
}
