package node

import (
	"context"
	"encoding/json"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
)

// runLease renews the node's Lease, like stock's lease controller. It never waits for the runtime or the disk.
func (n *Node) runLease(ctx context.Context) {
	if !n.synced.Wait(ctx) {
		return
	}
	interval := time.Duration(n.cfg.NodeLeaseDurationSeconds) * time.Second / 4
	initial := wake.Backoff(initialRetryDelay, min(interval, maxRetryDelay))
	for backoff := initial; ; {
		delay := wait.Jitter(interval, 0.04)
		// A Lease without an owner Node would never be garbage collected.
		if owner := n.watchedNode(); owner != nil {
			err := n.renewLease(ctx, owner)
			n.api.reportWrite(ctx, "lease", err)
			if err == nil {
				backoff = initial
			} else {
				delay = backoff.Step()
			}
		}
		if !wake.Sleep(ctx, delay, nil) {
			return
		}
	}
}

// renewLease patches or creates the Lease. A patch cannot conflict, so another writer cannot delay the heartbeat.
func (n *Node) renewLease(ctx context.Context, owner *v1.Node) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	lease := &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name: owner.Name, Namespace: v1.NamespaceNodeLease,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: owner.Name, UID: owner.UID}},
		},
		Spec: coordinationv1.LeaseSpec{
			HolderIdentity: new(owner.Name), LeaseDurationSeconds: new(n.cfg.NodeLeaseDurationSeconds), RenewTime: new(metav1.NowMicro()),
		},
	}
	patch, err := json.Marshal(lease)
	if err != nil {
		return err
	}
	if _, err = n.api.leases.Patch(ctx, lease.Name, types.MergePatchType, patch, metav1.PatchOptions{}); apierrors.IsNotFound(err) {
		_, err = n.api.leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	return err
}
