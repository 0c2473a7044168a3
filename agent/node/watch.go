package node

import (
	"context"
	"log/slog"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/internal/kube"
)

// watch lists and watches this Node by name. The node authorizer allows access to no other.
func (n *Node) watch(ctx context.Context) {
	var lastError string
	cache := kube.NewCache(n.api.nodes, kube.CacheOptions[*v1.Node]{
		FieldSelector: fields.OneTermEqualSelector(metav1.ObjectNameField, n.cfg.NodeName).String(),
		OnChange:      n.onNodeChange,
		OfflineStore:  n.api.offline,
		OnError: func(err error) {
			if n.api.trackReachability(err) && err.Error() != lastError {
				lastError = err.Error()
				slog.Error("The API server refuses a request; retrying", "task", "watch the Node", "err", err)
			}
		},
	})
	// A cache retries forever, so Run returns only when ctx ends.
	_ = cache.Run(ctx)
}

func (n *Node) onNodeChange(before, after *v1.Node) {
	if after == nil {
		slog.Warn("The Node was deleted; restart Keelson to register it again", "node", n.cfg.NodeName)
		n.update(func(*localState) { n.deleted = true })
		return
	}
	n.update(func(local *localState) {
		n.watched, n.deleted = after, false
		if readyThisBoot(after, local.machine) {
			local.awaitProxy = false
		}
	})
	n.updateStored(func() {})
	n.synced.Open()
	switch was := before != nil && before.Spec.Unschedulable; {
	case after.Spec.Unschedulable && !was:
		n.statusEvent("NodeNotSchedulable")
	case was && !after.Spec.Unschedulable:
		n.statusEvent("NodeSchedulable")
	}
}

// watchedNode returns the last Node from the watch, or nil if there is none or it has been deleted.
func (n *Node) watchedNode() *v1.Node {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.deleted {
		return nil
	}
	return n.watched
}
