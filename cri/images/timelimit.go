package images

import (
	"context"
	"fmt"
	"time"

	"keelson/internal/crio"
)

// firstTimeLimit is the time for a pull that the runtime would let stall for ever. No one can tell such a pull from a
// slow one, so the limit doubles each time that it is reached.
const firstTimeLimit = 20 * time.Minute

// A timeLimitError is the error of a pull that reached this limit.
type timeLimitError time.Duration

func (e timeLimitError) Error() string {
	return fmt.Sprintf("the pull was cancelled after %s, and the next gets twice as long: set CRI-O's pull_progress_timeout to cancel only a pull that stalls", time.Duration(e))
}

// timeLimit returns the time for a pull, or 0 if the runtime itself ends one that stalls, as containerd does. reached
// is the last limit that the pod's pulls of the image reached.
func timeLimit(runtime *crio.Config, reached time.Duration) time.Duration {
	if runtime == nil || runtime.PullProgressTimeout > 0 {
		return 0
	}
	return max(firstTimeLimit, 2*reached)
}

func withTimeLimit(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	if limit == 0 {
		return ctx, func() { cancel(nil) }
	}
	// A deadline would travel with the call, and the runtime's own timeout could come back first.
	timer := time.AfterFunc(limit, func() { cancel(timeLimitError(limit)) })
	return ctx, func() { timer.Stop(); cancel(nil) }
}
