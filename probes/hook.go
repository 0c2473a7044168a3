package probes

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

// hookLimit bounds a hook. The API sets no limit on postStart, and without a
// deadline here the runtime client's short default would apply.
const hookLimit = 365 * 24 * time.Hour

// Hook runs a postStart or preStop handler until it finishes or ctx ends. The
// error can hold the command's output, so it is not fit for an event.
func Hook(ctx context.Context, runtime Runtime, pod *v1.Pod, c *v1.Container, containerID, podIP string, h *v1.LifecycleHandler) error {
	ctx, cancel := context.WithTimeout(ctx, hookLimit)
	defer cancel()
	switch {
	case h.Exec != nil:
		return execHook(ctx, runtime, containerID, h.Exec.Command)
	case h.HTTPGet != nil:
		return httpHook(ctx, Target{Pod: pod, Container: c, PodIP: podIP}, h.HTTPGet)
	case h.Sleep != nil:
		if !wake.Sleep(ctx, time.Duration(min(h.Sleep.Seconds, int64(hookLimit/time.Second)))*time.Second, nil) {
			return fmt.Errorf("sleep of %d s was cut short: %w", h.Sleep.Seconds, ctx.Err())
		}
		return nil
	default:
		return errors.New("the hook has no exec, httpGet or sleep handler")
	}
}

func execHook(ctx context.Context, runtime Runtime, containerID string, command []string) error {
	reply, err := runtime.ExecSync(ctx, &rt.ExecSyncRequest{ContainerId: containerID, Cmd: command}, clipReply())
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
