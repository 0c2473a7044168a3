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
	// maxRetryDelay is short so that the Node is true soon after an outage.
	maxRetryDelay = 3 * time.Second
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

// api is the API server as this package uses it.
type api struct {
	host string
	// reader shares the pods' rate limit. nodes and leases have one each, so
	// that no burst of pods can make the node look dead.
	reader, nodes nodeClient
	leases        leaseClient
	shelf         kube.OfflineStore

	away atomic.Bool
}

func newAPI(client *kube.Client) (*api, error) {
	status, err := client.WithLimit(5, 20)
	if err != nil {
		return nil, err
	}
	lease, err := client.WithLimit(5, 10)
	if err != nil {
		return nil, err
	}
	return &api{host: client.Host(), reader: client.Nodes(), nodes: status.Nodes(), leases: lease.Leases(v1.NamespaceNodeLease), shelf: client.OfflineStore("node")}, nil
}

// reached logs one line when the server goes away and one when it is back. It reports whether err is a refusal.
func (a *api) reached(err error) (refused bool) {
	if errors.Is(err, context.Canceled) {
		return false
	}
	var status apierrors.APIStatus
	refused = errors.As(err, &status) && status.Status().Code < http.StatusBadGateway
	switch away := err != nil && !refused; {
	case a.away.Swap(away) == away:
	case away:
		slog.Warn("Waiting for the API server; pods keep running", "server", a.host, "err", err)
	default:
		slog.Info("The API server is reachable", "server", a.host)
	}
	return refused
}

// reportWrite takes the outcome of a write of the given kind.
func (a *api) reportWrite(ctx context.Context, kind string, err error) {
	a.reached(err)
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: kind}, err)
}

// OverwriteResources changes extended resources of the Node, which status updates leave to other writers.
func (n *Node) OverwriteResources(ctx context.Context, amounts v1.ResourceList) error {
	patch, err := json.Marshal(map[string]map[string]v1.ResourceList{"status": {"capacity": amounts, "allocatable": amounts}})
	if err != nil || n.api == nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	_, err = n.api.reader.Patch(ctx, n.cfg.NodeName, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	writes.Report(ctx, writes.Write{Target: writes.API, Kind: "Node resources"}, err)
	return err
}
