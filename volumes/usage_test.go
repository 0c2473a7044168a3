package volumes

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

func TestADeadMountHoldsOneCallAndNoCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls atomic.Int32
		revived := make(chan struct{})
		measure := singleFlight("/mnt", func() (statsapi.FsStats, error) {
			calls.Add(1)
			<-revived
			return statsapi.FsStats{}, nil
		})
		for range 3 {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			if _, err := measure(ctx); !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v, want a timeout", err)
			}
			cancel()
		}
		close(revived)
		synctest.Wait()
		if _, err := measure(t.Context()); err != nil || calls.Load() != 2 {
			t.Errorf("got %v after %d calls, want one that hung and one that answered", err, calls.Load())
		}
	})
}
