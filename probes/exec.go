package probes

import (
	"context"
	"fmt"
	"strings"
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
		reply, err := runtime.ExecSync(ctx, request)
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
