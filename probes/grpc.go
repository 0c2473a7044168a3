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
)

func checkGRPC(ctx context.Context, t Target, action *v1.GRPCAction, timeout time.Duration) (finding, error) {
	addr, err := address(t, "", intstr.FromInt32(action.Port))
	if err != nil {
		return finding{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := grpc.NewClient("passthrough:///"+addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUserAgent(userAgent("probe")),
		grpc.WithMaxHeaderListSize(maxHeaders),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) { return dial(ctx, addr) }))
	if err != nil {
		return finding{}, err
	}
	defer func() { _ = conn.Close() }()

	request := &health.HealthCheckRequest{}
	if action.Service != nil {
		request.Service = *action.Service
	}
	reply, err := health.NewHealthClient(conn).Check(ctx, request, grpc.MaxCallRecvMsgSize(maxOutput))
	switch status.Code(err) {
	case codes.OK:
		if reply.Status != health.HealthCheckResponse_SERVING {
			return finding{failed, fmt.Sprintf("service unhealthy (responded with %q)", reply.Status)}, nil
		}
		return finding{verdict: succeeded}, nil
	case codes.Unimplemented:
		return finding{failed, fmt.Sprintf("the server at %s does not implement grpc.health.v1.Health", addr)}, nil
	case codes.DeadlineExceeded:
		return finding{failed, fmt.Sprintf("timeout: health rpc did not complete within %s", timeout)}, nil
	default:
		return finding{failed, fmt.Sprintf("health rpc to %s: %v", addr, err)}, nil
	}
}
