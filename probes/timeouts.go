package probes

import (
	"context"
	"errors"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// IgnoringTimeouts is a Runtime on which an exec probe that overruns its timeout neither
// passes nor fails. That is what stock does with the feature gate ExecProbeTimeout off.
type IgnoringTimeouts struct{ Runtime }

// ExecSync is part of Runtime.
func (r IgnoringTimeouts) ExecSync(ctx context.Context, in *rt.ExecSyncRequest, opts ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	reply, err := r.Runtime.ExecSync(ctx, in, opts...)
	if status.Code(err) == codes.DeadlineExceeded {
		return nil, errors.New("command timed out, which does not count while the feature gate ExecProbeTimeout is off")
	}
	return reply, err
}
