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

// renewLease is the node's heartbeat. It waits on neither the runtime nor the disk.
func (n *Node) renewLease(ctx context.Context) {
	if !n.synced.wait(ctx) {
		return
	}
	interval := time.Duration(n.cfg.NodeLeaseDurationSeconds) * time.Second / 4
	for retry := time.Duration(0); ; {
		delay := wait.Jitter(interval, 0.04)
		// A lease without a Node to own it would never be collected.
		if owner := n.existing(); owner != nil {
			err := n.renew(ctx, owner)
			n.api.reportWrite(ctx, "lease", err)
			if err == nil {
				retry = 0
			} else {
				retry = longer(retry, min(interval, maxRetryDelay))
				delay = retry
			}
		}
		if !wake.Sleep(ctx, delay, nil) {
			return
		}
	}
}

// renew patches the lease, so that no other writer of it can hold up the heartbeat.
func (n *Node) renew(ctx context.Context, owner *v1.Node) error {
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
