package wake

import (
	"context"
	"time"
)

// Sleep waits for a time or for a signal, which may be nil. It reports false if ctx has ended.
func Sleep(ctx context.Context, d time.Duration, early Signal) bool {
	select {
	case <-time.After(d):
	case <-early:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
