package actions

import (
	"context"
	"math"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
)

// minGracePeriod is the time between SIGTERM and SIGKILL when the grace period has run out.
const minGracePeriod = 2 * time.Second

// Stop has the runtime signal a container, and kill it at the action's deadline.
type Stop struct {
	Runtime Runtime
	Events  Events
}

func (a *Stop) Run(ctx context.Context, r Request) (Update, error) {
	grace := max(time.Until(r.Deadline), minGracePeriod)
	if r.Kill {
		grace = 0
	}
	call, cancel := context.WithTimeout(ctx, grace+a.Runtime.CallTimeout)
	defer cancel()
	_, err := a.Runtime.StopContainer(call, &rt.StopContainerRequest{ContainerId: r.ID, Timeout: int64(math.Ceil(grace.Seconds()))})
	if err = cri.IgnoreNotFound(err); err != nil && ctx.Err() == nil {
		a.Events.Warning(r.Pod, "", "FailedKillPod", "error killing pod: stop container %s: %s", r.Container, cri.ErrorMessage(err))
	}
	return nil, err
}
