package node

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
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
	Get(ctx context.Context, name string, options metav1.GetOptions) (*coordinationv1.Lease, error)
	Create(ctx context.Context, lease *coordinationv1.Lease, options metav1.CreateOptions) (*coordinationv1.Lease, error)
	Update(ctx context.Context, lease *coordinationv1.Lease, options metav1.UpdateOptions) (*coordinationv1.Lease, error)
}

// api is the API server as this package uses it, and what was last logged about it.
type api struct {
	host string
	// reader shares the pods' rate limit. nodes and leases have one each, so
	// that no burst of pods can make the node look dead.
	reader, nodes nodeClient
	leases        leaseClient
	shelf         kube.Shelf

	mu       sync.Mutex
	away     bool
	refusals map[string]string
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
	return &api{host: client.Host(), reader: client.Nodes(), nodes: status.Nodes(), leases: lease.Leases(v1.NamespaceNodeLease), shelf: client.Shelf("node")}, nil
}

// report logs how a task went, if that is news: one line when the server goes
// away, one when it is back, and one for each different refusal.
func (a *api) report(task string, err error) {
	if errors.Is(err, context.Canceled) {
		return
	}
	var status apierrors.APIStatus
	refused := errors.As(err, &status) && status.Status().Code < http.StatusBadGateway
	away, refusal := err != nil && !refused, ""
	if refused {
		refusal = err.Error()
	}

	a.mu.Lock()
	wasAway, lastRefusal := a.away, a.refusals[task]
	if a.refusals == nil {
		a.refusals = map[string]string{}
	}
	a.away, a.refusals[task] = away, refusal
	a.mu.Unlock()

	switch {
	case away && !wasAway:
		slog.Warn("Waiting for the API server; pods keep running", "server", a.host, "err", err)
	case wasAway && !away:
		slog.Info("The API server is reachable", "server", a.host)
	}
	if refused && refusal != lastRefusal {
		slog.Error("The API server refuses a request; retrying", "task", task, "err", err)
	}
}
