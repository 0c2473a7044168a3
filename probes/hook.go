package probes

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

// hookTimeout bounds a hook. The API sets no limit on postStart, and without a
// deadline here the runtime client's short default would apply.
const hookTimeout = 365 * 24 * time.Hour

// largeReplyHooks holds the UIDs of the pods that are running a postStart hook without a limit on its reply.
var largeReplyHooks sync.Map

// PostStartHook runs a postStart handler until it finishes or ctx ends. The
// error can hold the command's output, so it is not fit for an event.
func PostStartHook(ctx context.Context, runtime Runtime, t Target, h *v1.LifecycleHandler) error {
	return runHook(ctx, t, h, func(ctx context.Context) error {
		return execPostStart(ctx, runtime, t.Pod.UID, t.ContainerID, h.Exec.Command)
	})
}

// PreStopHook runs a preStop handler. A pod's preStop hooks run concurrently and gRPC buffers each reply
// whole, so a reply over smallReplyLimit is dropped. It still shows that the hook has finished, which is all
// that termination needs.
func PreStopHook(ctx context.Context, runtime Runtime, t Target, h *v1.LifecycleHandler) error {
	return runHook(ctx, t, h, func(ctx context.Context) error {
		err := execHook(ctx, runtime, t.ContainerID, h.Exec.Command, grpc.MaxCallRecvMsgSize(smallReplyLimit))
		if status.Code(err) == codes.ResourceExhausted {
			return nil
		}
		return err
	})
}

func runHook(ctx context.Context, t Target, h *v1.LifecycleHandler, exec func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, hookTimeout)
	defer cancel()
	switch {
	case h.Exec != nil:
		return exec(ctx)
	case h.HTTPGet != nil:
		return httpHook(ctx, t, h.HTTPGet)
	case h.Sleep != nil:
		if !wake.Sleep(ctx, time.Duration(min(h.Sleep.Seconds, int64(hookTimeout/time.Second)))*time.Second, nil) {
			return fmt.Errorf("sleep of %d s was cut short: %w", h.Sleep.Seconds, ctx.Err())
		}
		return nil
	default:
		return errors.New("the hook has no exec, httpGet or sleep handler")
	}
}

// execPostStart runs one postStart hook per pod without a limit on its reply. Concurrent ones, as when
// containers restart together, run at once under smallReplyLimit. If one exceeds that, its exit code is lost,
// so it waits and runs again without the limit.
func execPostStart(ctx context.Context, runtime Runtime, pod types.UID, containerID string, command []string) error {
	_, busy := largeReplyHooks.LoadOrStore(pod, nil)
	if busy {
		if err := execHook(ctx, runtime, containerID, command, grpc.MaxCallRecvMsgSize(smallReplyLimit)); status.Code(err) != codes.ResourceExhausted {
			return err
		}
	}
	for ; busy; _, busy = largeReplyHooks.LoadOrStore(pod, nil) {
		if !wake.Sleep(ctx, time.Second, nil) {
			return fmt.Errorf("wait for the pod's other postStart hooks: %w", ctx.Err())
		}
	}
	defer largeReplyHooks.Delete(pod)
	return execHook(ctx, runtime, containerID, command)
}

func execHook(ctx context.Context, runtime Runtime, containerID string, command []string, options ...grpc.CallOption) error {
	reply, err := runtime.ExecSync(ctx, &rt.ExecSyncRequest{ContainerId: containerID, Cmd: command}, append(options, truncateReply())...)
	if err != nil {
		return fmt.Errorf("run %q: %w", strings.Join(command, " "), err)
	}
	if reply.ExitCode != 0 {
		return fmt.Errorf("command %q exited with %d: %s", strings.Join(command, " "), reply.ExitCode, output(reply))
	}
	return nil
}

// httpHook succeeds on any reply, whatever its status, as stock's does.
func httpHook(ctx context.Context, t Target, action *v1.HTTPGetAction) error {
	request, err := newRequest(ctx, t, action, "lifecycle")
	if err != nil {
		return err
	}
	reply, err := send(request)
	if errors.Is(err, http.ErrSchemeMismatch) {
		// Kubelets once ignored the scheme, so working pods ask for HTTPS and serve HTTP.
		slog.Warn("A lifecycle hook asks for HTTPS but its server speaks HTTP; trying HTTP",
			"pod", t.Pod.Namespace+"/"+t.Pod.Name, "container", t.Container.Name)
		request = request.Clone(ctx)
		request.URL.Scheme = "http"
		request.Header.Del("Authorization")
		reply, err = send(request)
	}
	if err != nil {
		return err
	}
	_, _ = readBody(reply) // The request has been delivered, which is all that a hook promises.
	return nil
}
