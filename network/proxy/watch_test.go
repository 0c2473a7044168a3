package proxy

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestAWatchFailureIsLoggedOnceAndOnlyIfItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failures := &watchFailures{streaks: map[string]streak{}}
		var due []bool
		for _, seconds := range []time.Duration{0, 2, 3600, 3, 3, 3} {
			time.Sleep(seconds * time.Second)
			due = append(due, failures.shouldLog("services", 5*time.Second))
		}
		if want := []bool{false, false, false, false, true, false}; !slices.Equal(due, want) {
			t.Errorf("got %v, want %v", due, want)
		}
	})
}
