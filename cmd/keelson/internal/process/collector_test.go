package process

import (
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestTheHeapHasMoreRoomOnlyWhileCollectionsFollowEachOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var percent, releases atomic.Int64
		p := &pacer{setPercent: func(to int) { percent.Store(int64(to)) }}
		p.release = func() { releases.Add(1); p.collected() }
		collect := func(times int, apart time.Duration) {
			for range times {
				time.Sleep(apart)
				p.collected()
			}
		}
		expect := func(when string, wantPercent, wantReleases int64) {
			t.Helper()
			if synctest.Wait(); percent.Load() != wantPercent || releases.Load() != wantReleases {
				t.Fatalf("%s: %d%% after %d releases, want %d%% after %d", when, percent.Load(), releases.Load(), wantPercent, wantReleases)
			}
		}
		p.start()
		expect("at the start", busyGCPercent, 0)
		time.Sleep(time.Hour)
		expect("after it", restingGCPercent, 1)
		collect(100, 15*time.Second)
		expect("while it is scraped", restingGCPercent, 1)
		collect(100, time.Second)
		expect("in a burst", busyGCPercent, 1)
		time.Sleep(restAfter)
		expect("after that", restingGCPercent, 2)
	})
}

func TestEachCollectionIsNoticed(t *testing.T) {
	var noticed atomic.Int64
	afterEachCollection(func() { noticed.Add(1) })
	for deadline := time.Now().Add(time.Minute); noticed.Load() < 3; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatalf("only %d collections were noticed", noticed.Load())
		}
	}
}
