package node

import (
	"context"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
)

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
