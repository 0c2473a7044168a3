package wake

import (
	"context"
	"time"
)

// Sleep waits for d, or until early (which may be nil) is signalled. It returns false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration, early Signal) bool {
	select {
	case <-time.After(d):
	case <-early:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
