package node

import (
	"context"
	"log/slog"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/resourceversion"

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

// Await waits until test returns true for the Node as stored in the API server. test is not called while a status patch
// is in flight, because the patch might undo what it sees.
func (n *Node) Await(ctx context.Context, test func(stored *v1.Node) bool) error {
	for {
		n.mu.Lock()
		stored, writing, changed := newerNode(n.watched, n.written), n.writing, n.storedChanged
		n.mu.Unlock()
		if stored != nil && !writing && test(stored) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// updateStored runs change, which may set written or writing, under the lock. Then it wakes Await.
func (n *Node) updateStored(change func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change()
	close(n.storedChanged)
	n.storedChanged = make(chan struct{})
}

// newerNode returns the response to the last patch until the watch has caught up with it.
func newerNode(watched, written *v1.Node) *v1.Node {
	if watched != nil && written != nil {
		if order, err := resourceversion.CompareResourceVersion(written.ResourceVersion, watched.ResourceVersion); err == nil && order > 0 {
			return written
		}
	}
	return watched
}
