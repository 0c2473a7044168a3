// Package cri owns the connection to the container runtime. It makes CRI calls with deadlines, reads one pod's
// sandboxes and containers, and reports which pods have changed. Stock's counterparts are the CRI client and
// the PLEG.
package cri

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/wait"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// maxReply is the largest reply that containerd and CRI-O send.
const maxReply = 16 << 20

// A Client calls the CRI runtime and image services. A call without a deadline gets the default timeout,
// except PullImage, which gets none.
type Client struct {
	rt.RuntimeServiceClient
	rt.ImageServiceClient

	endpoint    string
	timeout     time.Duration
	metrics     *metrics
	connections []*grpc.ClientConn
	// name is from the last answer to Version.
	name atomic.Pointer[string]
	// dials counts the attempts to connect. A runtime that has restarted is reached only after another.
	dials atomic.Uint64
	crio  atomic.Pointer[crioReading]
}

// Dial returns a client that connects, and reconnects, on use. An empty imageEndpoint means endpoint.
func Dial(endpoint, imageEndpoint string, timeout time.Duration) (*Client, error) {
	c := &Client{endpoint: endpoint, timeout: timeout, metrics: newMetrics()}
	connection, err := c.connect(endpoint)
	if err != nil {
		return nil, err
	}
	c.RuntimeServiceClient = rt.NewRuntimeServiceClient(connection)
	if imageEndpoint != "" && imageEndpoint != endpoint {
		if connection, err = c.connect(imageEndpoint); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	c.ImageServiceClient = rt.NewImageServiceClient(connection)
	return c, nil
}

// ImageConnection returns the connection to the image service, on which containerd serves its own API too.
func (c *Client) ImageConnection() grpc.ClientConnInterface {
	return c.connections[len(c.connections)-1]
}

func (c *Client) connect(endpoint string) (*grpc.ClientConn, error) {
	path := strings.TrimPrefix(endpoint, "unix://")
	if !strings.HasPrefix(path, "/") {
		return nil, fmt.Errorf("runtime endpoint %q: want unix:///path/to/socket", endpoint)
	}
	connection, err := grpc.NewClient("unix://"+path,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			c.dials.Add(1)
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply)),
		grpc.WithChainUnaryInterceptor(c.metrics.intercept, c.setDeadline),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, MaxDelay: time.Second},
			MinConnectTimeout: 5 * time.Second,
		}))
	if err != nil {
		return nil, fmt.Errorf("runtime endpoint %q: %w", endpoint, err)
	}
	c.connections = append(c.connections, connection)
	return connection, nil
}

func (c *Client) setDeadline(ctx context.Context, method string, request, reply any, connection *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if _, has := ctx.Deadline(); !has && method != rt.ImageService_PullImage_FullMethodName {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.timeout)
		defer cancel()
	}
	return invoke(ctx, method, request, reply, connection, options...)
}

// Close drops the connections.
func (c *Client) Close() error {
	var errs []error
	for _, connection := range c.connections {
		errs = append(errs, connection.Close())
	}
	return errors.Join(errs...)
}

// WaitForRuntime blocks until the runtime answers a Version call, and returns the answer.
func (c *Client) WaitForRuntime(ctx context.Context) (version *rt.VersionResponse, err error) {
	logged := false
	err = wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		version, err = c.Version(ctx, &rt.VersionRequest{})
		if err != nil && !logged && ctx.Err() == nil {
			logged = true
			slog.Warn("Waiting for the container runtime", "endpoint", c.endpoint, "cause", ErrorMessage(err))
		}
		return err == nil, nil
	})
	return version, err
}

// CgroupDriver returns the runtime's cgroup driver, or "" if the runtime does not report one.
func (c *Client) CgroupDriver(ctx context.Context) (string, error) {
	reply, err := c.RuntimeConfig(ctx, &rt.RuntimeConfigRequest{})
	if status.Code(err) == codes.Unimplemented {
		c.metrics.losingSupport.WithLabelValues(runtimeConfigRequiredFrom).Set(1)
	} else if err != nil {
		return "", fmt.Errorf("ask the runtime for its cgroup driver: %w", err)
	}
	if reply.GetLinux() == nil {
		return "", nil
	}
	return strings.ToLower(reply.GetLinux().GetCgroupDriver().String()), nil
}

// ErrorMessage returns the text of a runtime's error without gRPC's prefix.
func ErrorMessage(err error) string { return status.Convert(err).Message() }

// IgnoreNotFound drops the error of a call on something that is already gone.
func IgnoreNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// IsInterrupted reports whether a call was cancelled, timed out or lost its connection. Its outcome is then
// unknown: it may still succeed, or may have failed only because of the interruption.
func IsInterrupted(err error) bool {
	code := status.Code(err)
	return code == codes.Canceled || code == codes.DeadlineExceeded || code == codes.Unavailable
}

// IsAlreadyStarting reports whether containerd refused a start because an earlier one has not finished.
func IsAlreadyStarting(err error) bool {
	return strings.Contains(ErrorMessage(err), "already in starting state")
}

// IsNameReserved reports whether a create call failed because an earlier one for
// the same name has not finished. containerd and CRI-O give this no code of its own.
func IsNameReserved(err error) bool {
	return strings.Contains(ErrorMessage(err), "is reserved")
}
