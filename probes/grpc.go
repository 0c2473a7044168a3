package probes

import (
	"context"
	"fmt"
	"net"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

func checkGRPC(ctx context.Context, t Target, action *v1.GRPCAction, timeout time.Duration) checkResult {
	addr, err := address(t, "", intstr.FromInt32(action.Port))
	if err != nil {
		return checkResult{errored, err.Error()}
	}
	conn, err := grpc.NewClient("passthrough:///"+addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUserAgent(t.userAgent("probe")),
		grpc.WithMaxHeaderListSize(maxHeaders),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return dial(ctx, addr) }))
	if err != nil {
		return checkResult{errored, err.Error()}
	}
	defer func() { _ = conn.Close() }()

	request := &health.HealthCheckRequest{Service: ptr.Deref(action.Service, "")}
	reply, err := health.NewHealthClient(conn).Check(ctx, request, grpc.MaxCallRecvMsgSize(maxOutput))
	switch status.Code(err) {
	case codes.OK:
		if reply.Status != health.HealthCheckResponse_SERVING {
			return checkResult{failed, fmt.Sprintf("service unhealthy (responded with %q)", reply.Status)}
		}
		return checkResult{outcome: succeeded}
	case codes.Unimplemented:
		return checkResult{failed, fmt.Sprintf("the server at %s does not implement grpc.health.v1.Health", addr)}
	case codes.DeadlineExceeded:
		return checkResult{failed, fmt.Sprintf("timeout: health rpc did not complete within %s", timeout)}
	default:
		return checkResult{failed, fmt.Sprintf("health rpc to %s: %v", addr, err)}
	}
}
