package probes

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/expand"
)

const (
	// execOverhead is the runtime's time, beyond a probe's timeout, to start the
	// command and to clean up after it.
	execOverhead = 2 * time.Minute
	// execAttempts is how many times one probe attempt calls ExecSync if the call itself fails.
	execAttempts = 3
	// maxCommand bounds an expanded command. It is Linux's usual ARG_MAX.
	maxCommand = 2 << 20
	// smallReplyLimit is the largest ExecSync reply that a pod's probes and hooks may receive concurrently.
	smallReplyLimit = 256 << 10
)

// A Runtime runs commands in containers.
type Runtime interface {
	ExecSync(ctx context.Context, in *rt.ExecSyncRequest, opts ...grpc.CallOption) (*rt.ExecSyncResponse, error)
}

func checkExec(ctx context.Context, runtime Runtime, t Target, action *v1.ExecAction, timeout time.Duration) checkResult {
	command, fits := expand.Words(action.Command, literalVariables(t.Container), maxCommand)
	if !fits {
		return checkResult{errored, fmt.Sprintf("the command expands to more than %d bytes", maxCommand)}
	}
	request := &rt.ExecSyncRequest{ContainerId: t.ContainerID, Cmd: command, Timeout: int64(timeout / time.Second)}
	ctx, cancel := context.WithTimeout(ctx, timeout+execOverhead)
	defer cancel()
	for attempt := 1; ; attempt++ {
		reply, err := runProbeCommand(ctx, runtime, t, request)
		switch {
		case err == nil && reply.ExitCode == 0:
			return checkResult{outcome: succeeded}
		case err == nil:
			return checkResult{failed, output(reply)}
		case status.Code(err) == codes.DeadlineExceeded:
			return checkResult{failed, fmt.Sprintf("command timed out: %q timed out after %s", strings.Join(request.Cmd, " "), timeout)}
		case attempt == execAttempts || ctx.Err() != nil:
			return checkResult{errored, err.Error()}
		}
	}
}

// runProbeCommand runs a probe's command. gRPC buffers a reply whole, so the probes of a pod that have
// exceeded smallReplyLimit run one at a time.
func runProbeCommand(ctx context.Context, runtime Runtime, t Target, request *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
	if !t.large.seen.Load() {
		reply, err := runtime.ExecSync(ctx, request, truncateReply(), grpc.MaxCallRecvMsgSize(smallReplyLimit))
		if status.Code(err) != codes.ResourceExhausted {
			return reply, err
		}
		t.large.seen.Store(true)
	}
	if err := t.large.podLock.Acquire(ctx, 1); err != nil {
		return nil, fmt.Errorf("wait for the pod's other probes that print over %d KiB: %w", smallReplyLimit>>10, err)
	}
	defer t.large.podLock.Release(1)
	return runtime.ExecSync(ctx, request, truncateReply())
}

type largeReplies struct {
	// seen is set once one of the container's probes has exceeded the limit.
	seen atomic.Bool
	// podLock is shared by the pod's containers.
	podLock *semaphore.Weighted
}

func output(reply *rt.ExecSyncResponse) string {
	return truncate(string(reply.Stdout) + string(reply.Stderr))
}

// literalVariables returns the variables' literal values in the spec. Values from Secrets are left out, since
// a command can appear in an event.
func literalVariables(c *v1.Container) map[string]string {
	vars := make(map[string]string, len(c.Env))
	for _, variable := range c.Env {
		vars[variable.Name] = variable.Value
	}
	return vars
}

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
