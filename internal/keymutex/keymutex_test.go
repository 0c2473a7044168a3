package keymutex

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestALockBlocksOnlyItsOwnNameAndOnlyUntilTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var locks KeyMutex
		take := func(name string, want error) (done func()) {
			t.Helper()
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			done, err := locks.Lock(ctx, name)
			if !errors.Is(err, want) {
				t.Fatalf("%s: got %v, want %v", name, err, want)
			}
			return done
		}
		done := take("a", nil)
		take("b", nil)
		take("a", context.DeadlineExceeded)
		time.AfterFunc(time.Second, done)
		take("a", nil)
	})
}
