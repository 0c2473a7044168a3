// Package poll owns how a command waits for a condition, and what it reports when it gives up.
package poll

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

// Until calls check every 200 ms until it returns nil. After the timeout, it returns check's last error. The timeout
// does not cancel a check that is running, so that error names the real cause.
func Until(ctx context.Context, timeout time.Duration, check func(context.Context) error) (last error) {
	err := wait.PollUntilContextTimeout(ctx, 200*time.Millisecond, timeout, true, func(context.Context) (bool, error) {
		last = check(ctx)
		return last == nil, nil
	})
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return last
}
