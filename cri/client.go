// Package cri owns the connection to the container runtime: calls with
// deadlines, the picture of one pod, and the news that a pod has changed.
package cri

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// maxReply is the largest reply that containerd and CRI-O send.
const maxReply = 16 << 20

// A Client is the runtime's two services. Each call has a deadline: the
// caller's, or else the default one. Pulls take as long as they need.
type Client struct {
	rt.RuntimeServiceClient
	rt.ImageServiceClient

	endpoint    string
	metrics     *metrics
	connections []*grpc.ClientConn
}

// Dial prepares a client, which connects, and reconnects, when it is used.
// An empty imageEndpoint means the runtime's own.
func Dial(endpoint, imageEndpoint string, timeout time.Duration) (*Client, error) {
	c := &Client{endpoint: endpoint, metrics: newMetrics()}
	connection, err := c.connect(endpoint, timeout)
	if err != nil {
		return nil, err
	}
	c.RuntimeServiceClient = rt.NewRuntimeServiceClient(connection)
	if imageEndpoint != "" && imageEndpoint != endpoint {
		if connection, err = c.connect(imageEndpoint, timeout); err != nil {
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

func (c *Client) connect(endpoint string, timeout time.Duration) (*grpc.ClientConn, error) {
	path := strings.TrimPrefix(endpoint, "unix://")
	if !strings.HasPrefix(path, "/") {
		return nil, fmt.Errorf("runtime endpoint %q: want unix:///path/to/socket", endpoint)
	}
	connection, err := grpc.NewClient("unix://"+path,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply)),
		grpc.WithChainUnaryInterceptor(c.metrics.intercept, withDeadline(timeout)),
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

func withDeadline(timeout time.Duration) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, request, reply any, connection *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
		if _, has := ctx.Deadline(); !has && method != rt.ImageService_PullImage_FullMethodName {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, timeout)
			defer cancel()
		}
		return invoke(ctx, method, request, reply, connection, options...)
	}
}

// Close drops the connections.
func (c *Client) Close() error {
	var errs []error
	for _, connection := range c.connections {
		errs = append(errs, connection.Close())
	}
	return errors.Join(errs...)
}

// Await blocks until the runtime answers, and returns what it is.
func (c *Client) Await(ctx context.Context) (*rt.VersionResponse, error) {
	for said := false; ; said = true {
		version, err := c.Version(ctx, &rt.VersionRequest{})
		if err == nil {
			return version, nil
		}
		if !said && ctx.Err() == nil {
			slog.Warn("Waiting for the container runtime", "endpoint", c.endpoint, "cause", Message(err))
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// CgroupDriver returns the driver that the runtime uses, or "" if it does not say.
func (c *Client) CgroupDriver(ctx context.Context) (string, error) {
	reply, err := c.RuntimeConfig(ctx, &rt.RuntimeConfigRequest{})
	switch {
	case status.Code(err) == codes.Unimplemented:
		return "", nil
	case err != nil:
		return "", fmt.Errorf("ask the runtime for its cgroup driver: %w", err)
	case reply.GetLinux() == nil:
		return "", nil
	}
	return strings.ToLower(reply.GetLinux().GetCgroupDriver().String()), nil
}

// Message returns the runtime's own words in an error, without gRPC's wrapping.
func Message(err error) string { return status.Convert(err).Message() }

// IgnoreNotFound drops the error of a call on something that is already gone.
func IgnoreNotFound(err error) error {
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// Interrupted reports whether a call was cut short, and so has no verdict: it
// may yet succeed, or may have failed only because it was cut.
func Interrupted(err error) bool {
	code := status.Code(err)
	return code == codes.Canceled || code == codes.DeadlineExceeded || code == codes.Unavailable
}

// StartUnderWay reports whether containerd refused a start because an earlier one has not finished.
func StartUnderWay(err error) bool {
	return strings.Contains(Message(err), "already in starting state")
}

// NameReserved reports whether a create call failed because an earlier one for
// the same name has not finished. containerd and CRI-O give this no code of its own.
func NameReserved(err error) bool {
	message := Message(err)
	return strings.Contains(message, "is reserved")
}
