package csi

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/secret"
	"keelson/internal/steps"
)

const callTimeout = 2 * time.Minute

// A driver is one registration of a CSI driver. Only its limit changes once it is registered.
type driver struct {
	name, endpoint string
	info           *spec.NodeGetInfoResponse
	capabilities   sets.Set[spec.NodeServiceCapability_RPC_Type]
	calls          *prometheus.HistogramVec
	limit          atomic.Pointer[limit]
}

func (d *driver) stages() bool {
	return d.capabilities.Has(spec.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME)
}

func (d *driver) setsGroup() bool {
	return d.capabilities.Has(spec.NodeServiceCapability_RPC_VOLUME_MOUNT_GROUP)
}

// A callError is the failure of a call to a driver, with the request's secrets redacted.
type callError struct {
	driver, method string
	status         *status.Status
}

func (e *callError) Error() string {
	return fmt.Sprintf("%s of driver %s: %v", e.method, e.driver, e.status.Err())
}

// codeOf returns codes.Unknown for an error that is not a driver's.
func codeOf(err error) codes.Code {
	if failed, ok := errors.AsType[*callError](err); ok {
		return failed.status.Code()
	}
	return status.Code(err)
}

// isFinal reports whether a failed call is known to have ended without effect. After any other
// error it may still succeed, and must be repeated or undone.
func isFinal(err error) bool {
	uncertain := []codes.Code{codes.Canceled, codes.DeadlineExceeded, codes.Unavailable, codes.ResourceExhausted, codes.Aborted}
	_, answered := errors.AsType[*callError](err)
	return answered && !slices.Contains(uncertain, codeOf(err))
}

// A call is one request to a driver.
type call struct {
	*driver
	migrated bool
	// extraSecrets are values to redact that are not in the request's Secrets field, such as tokens.
	extraSecrets []string
}

// callToCompletion makes a call that changes a volume. It is not cancelled with ctx, because the
// driver would keep working on it, concurrently with the call that is meant to undo it.
func callToCompletion[Request, Reply any](ctx context.Context, c call, method func(spec.NodeClient, context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) error {
	running, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	_, err := method(spec.NewNodeClient(c), running, request)
	return err
}

// Invoke opens a connection for each call, so that an idle driver costs nothing, and a restarted one is reached at once.
func (c call) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	conn, err := grpc.NewClient("passthrough:///localhost", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(c.endpoint, "unix://"))
		}))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	name, began := method[strings.LastIndex(method, "/")+1:], time.Now()
	steps.Report(ctx, "waiting for %s of CSI driver %s", name, c.name)
	answer := status.Convert(conn.Invoke(ctx, method, request, reply, options...))
	c.calls.WithLabelValues(c.name, method, answer.Code().String(), strconv.FormatBool(c.migrated)).Observe(time.Since(began).Seconds())
	if answer.Code() == codes.OK {
		return nil
	}
	secrets := slices.Clone(c.extraSecrets)
	if holder, ok := request.(interface{ GetSecrets() map[string]string }); ok {
		secrets = slices.AppendSeq(secrets, maps.Values(holder.GetSecrets()))
	}
	if holder, ok := request.(interface{ GetVolumeCapability() *spec.VolumeCapability }); ok {
		secrets = append(secrets, secret.InOptions(holder.GetVolumeCapability().GetMount().GetMountFlags())...)
	}
	return &callError{c.name, name, status.New(answer.Code(), secret.Redact(answer.Message(), secrets))}
}

// NewStream is required by grpc.ClientConnInterface. CSI has no streaming calls.
func (call) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.ErrUnsupported
}
