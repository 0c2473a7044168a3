package probes

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/expand"
)

const (
	// execSlack is the runtime's time, beyond a probe's timeout, to start the
	// command and to clean up after it.
	execSlack = 2 * time.Minute
	// execAttempts is how often one try asks a runtime that answers with errors.
	execAttempts = 3
	// maxCommand bounds an expanded command. It is Linux's usual ARG_MAX.
	maxCommand = 2 << 20
	// usualReply is the most output that any number of a pod's probes may bring at once.
	usualReply = 256 << 10
)

// A Runtime runs commands in containers.
type Runtime interface {
	ExecSync(ctx context.Context, in *rt.ExecSyncRequest, opts ...grpc.CallOption) (*rt.ExecSyncResponse, error)
}

func checkExec(ctx context.Context, runtime Runtime, t Target, action *v1.ExecAction, timeout time.Duration) (finding, error) {
	command, fits := expand.Words(action.Command, literalVariables(t.Container), maxCommand)
	if !fits {
		return finding{}, fmt.Errorf("the command expands to more than %d bytes", maxCommand)
	}
	request := &rt.ExecSyncRequest{ContainerId: t.ContainerID, Cmd: command, Timeout: int64(timeout / time.Second)}
	ctx, cancel := context.WithTimeout(ctx, timeout+execSlack)
	defer cancel()
	for attempt := 1; ; attempt++ {
		reply, err := runProbeCommand(ctx, runtime, t, request)
		switch {
		case err == nil && reply.ExitCode == 0:
			return finding{verdict: succeeded}, nil
		case err == nil:
			return finding{failed, output(reply)}, nil
		case status.Code(err) == codes.DeadlineExceeded:
			return finding{failed, fmt.Sprintf("command timed out: %q timed out after %s", strings.Join(request.Cmd, " "), timeout)}, nil
		case attempt == execAttempts || ctx.Err() != nil:
			return finding{}, err
		}
	}
}

// runProbeCommand runs a probe's command. gRPC holds a reply whole, so the probes of one pod
// that have been found to print much take turns.
func runProbeCommand(ctx context.Context, runtime Runtime, t Target, request *rt.ExecSyncRequest) (*rt.ExecSyncResponse, error) {
	if t.large == nil {
		return runtime.ExecSync(ctx, request, clipReply())
	}
	if !t.large.seen.Load() {
		reply, err := runtime.ExecSync(ctx, request, clipReply(), grpc.MaxCallRecvMsgSize(usualReply))
		if status.Code(err) != codes.ResourceExhausted {
			return reply, err
		}
		t.large.seen.Store(true)
	}
	select {
	case t.large.turn <- struct{}{}:
		defer func() { <-t.large.turn }()
		return runtime.ExecSync(ctx, request, clipReply())
	case <-ctx.Done():
		return nil, fmt.Errorf("wait for the pod's other probes that print over %d KiB: %w", usualReply>>10, ctx.Err())
	}
}

// largeReplies is what a container needs for probes that print more than usualReply.
type largeReplies struct {
	seen atomic.Bool
	// turn has room for one, and is shared by the pod's containers.
	turn chan struct{}
}

func output(reply *rt.ExecSyncResponse) string {
	head := func(b []byte) string { return string(b[:min(len(b), maxOutput)]) }
	return clip(head(reply.Stdout) + head(reply.Stderr))
}

// literalVariables returns the values that the spec itself gives. Those from
// Secrets stay out, since a command can reach an event.
func literalVariables(c *v1.Container) map[string]string {
	vars := make(map[string]string, len(c.Env))
	for _, variable := range c.Env {
		vars[variable.Name] = variable.Value
	}
	return vars
}
