package node

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"sync/atomic"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/writes"
)

const (
	requestTimeout = 10 * time.Second
	// The retry delay is capped low so that the Node is up to date soon after an outage.
	initialRetryDelay = 50 * time.Millisecond
	maxRetryDelay     = 3 * time.Second
)

type nodeClient interface {
	kube.Source[*v1.NodeList]
	Get(ctx context.Context, name string, options metav1.GetOptions) (*v1.Node, error)
	Create(ctx context.Context, node *v1.Node, options metav1.CreateOptions) (*v1.Node, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*v1.Node, error)
}

type leaseClient interface {
	Create(ctx context.Context, lease *coordinationv1.Lease, options metav1.CreateOptions) (*coordinationv1.Lease, error)
	Patch(ctx context.Context, name string, kind types.PatchType, patch []byte, options metav1.PatchOptions, subresources ...string) (*coordinationv1.Lease, error)
}

// api holds this package's clients of the API server.
type api struct {
	host string
	// shared uses the same rate limit as the pods' requests. nodes and leases each have their own, so that a burst of
	// pods cannot delay the heartbeat.
	shared, nodes nodeClient
	leases        leaseClient
	offline       kube.OfflineStore

	unreachable atomic.Bool
}

// newAPI returns nil for a nil client.
func newAPI(client *kube.Client) *api {
	if client == nil {
		return nil
	}
	return &api{
		host: client.Host(), offline: client.OfflineStore("node"),
		shared: client.Nodes(), nodes: client.WithLimit(5, 20).Nodes(), leases: client.WithLimit(5, 10).Leases(v1.NamespaceNodeLease),
	}
}

// trackReachability takes the result of a request, and logs once when the API server becomes unreachable and once when
// it is back. It returns true if the server was reached and rejected the request.
func (a *api) trackReachability(err error) (rejected bool) {
	if errors.Is(err, context.Canceled) {
		return false
	}
	var status apierrors.APIStatus
	rejected = errors.As(err, &status) && status.Status().Code < http.StatusBadGateway
	switch unreachable := err != nil && !rejected; {
	case a.unreachable.Swap(unreachable) == unreachable:
	case unreachable:
		slog.Warn("Waiting for the API server; pods keep running", "server", a.host, "err", err)
	default:
		slog.Info("The API server is reachable", "server", a.host)
	}
	return rejected
}

// reportWrite records the result of a write in the list of failing writes.
func (a *api) reportWrite(ctx context.Context, kind string, err error) {
	a.trackReachability(err)
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: kind}, err)
}

// OverwriteResources patches the capacity and allocatable of extended resources, which status updates leave alone.
func (n *Node) OverwriteResources(ctx context.Context, amounts v1.ResourceList) error {
	patch, err := json.Marshal(map[string]map[string]v1.ResourceList{"status": {"capacity": amounts, "allocatable": amounts}})
	if err != nil || n.api == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err = n.api.shared.Patch(ctx, n.cfg.NodeName, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: "Node resources"}, err)
	return err
}
