package node

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

// renewLease is the node's heartbeat. It waits on neither the runtime nor the disk.
func (n *Node) renewLease(ctx context.Context) {
	if !n.synced.wait(ctx) {
		return
	}
	interval := time.Duration(n.cfg.NodeLeaseDurationSeconds) * time.Second / 4
	var lease *coordinationv1.Lease
	for retry := time.Duration(0); ; {
		delay := wait.Jitter(interval, 0.04)
		// A lease without a Node to own it would never be collected.
		if owner := n.existing(); owner != nil {
			var err error
			lease, err = n.renew(ctx, lease, owner)
			// A conflict only says that the copy was old, as after a write that timed out.
			if !apierrors.IsConflict(err) {
				n.api.report("renew the lease", err)
			}
			if err == nil {
				retry = 0
			} else {
				retry = longer(retry, min(interval, maxRetryDelay))
				lease, delay = nil, retry
			}
		}
		if !wake.Sleep(ctx, delay, nil) {
			return
		}
	}
}

// renew writes the lease: in one request if last, the result of the write before, is given.
func (n *Node) renew(ctx context.Context, last *coordinationv1.Lease, owner *v1.Node) (*coordinationv1.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	lease := last
	if lease == nil {
		var err error
		if lease, err = n.api.leases.Get(ctx, owner.Name, metav1.GetOptions{}); apierrors.IsNotFound(err) {
			lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: owner.Name, Namespace: v1.NamespaceNodeLease}}
		} else if err != nil {
			return nil, err
		}
	}
	lease.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: owner.Name, UID: owner.UID}}
	lease.Spec.HolderIdentity = new(owner.Name)
	lease.Spec.LeaseDurationSeconds = new(n.cfg.NodeLeaseDurationSeconds)
	lease.Spec.RenewTime = new(metav1.NowMicro())
	if lease.ResourceVersion == "" {
		return n.api.leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	return n.api.leases.Update(ctx, lease, metav1.UpdateOptions{})
}
