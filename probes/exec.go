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
)

const (
	// execSlack is the runtime's time, beyond a probe's timeout, to start the
	// command and to clean up after it.
	execSlack = 2 * time.Minute
	// execAttempts is how often one try asks a runtime that answers with errors.
	execAttempts = 3
	// maxCommand bounds an expanded command: repeated references to a long
	// value could otherwise fill the node's memory. It is Linux's usual ARG_MAX.
	maxCommand = 2 << 20
)

// A Runtime runs commands in containers.
type Runtime interface {
	ExecSync(ctx context.Context, in *rt.ExecSyncRequest, opts ...grpc.CallOption) (*rt.ExecSyncResponse, error)
}

func checkExec(ctx context.Context, runtime Runtime, t Target, action *v1.ExecAction, timeout time.Duration) (finding, error) {
	request := &rt.ExecSyncRequest{ContainerId: t.ContainerID, Timeout: int64(timeout / time.Second)}
	room := maxCommand
	for _, word := range action.Command {
		word = expand(word, t.Container.Env, room)
		if room -= len(word); room < 0 {
			return finding{}, fmt.Errorf("the command expands to more than %d bytes", maxCommand)
		}
		request.Cmd = append(request.Cmd, word)
	}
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

// expand replaces each $(NAME) with the value that the spec itself gives it,
// and $$ with $. Values from Secrets stay out, since a command can reach an event.
// It stops as soon as the result is longer than limit.
func expand(word string, env []v1.EnvVar, limit int) string {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(word, "$")
		out.WriteString(before)
		if !found || out.Len() > limit {
			return out.String()
		}
		name, rest, closed := strings.Cut(after, ")")
		if !closed || !strings.HasPrefix(name, "(") {
			out.WriteByte('$')
			word = strings.TrimPrefix(after, "$")
			continue
		}
		value := "$" + name + ")"
		for _, variable := range env {
			if variable.Name == name[1:] {
				value = variable.Value
			}
		}
		out.WriteString(value)
		word = rest
	}
}
