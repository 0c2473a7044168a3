package nftables

import (
	"fmt"
	"runtime"
	"testing"

	"keelson/network/proxy/service"
)

func atEachSize(b *testing.B, run func(*testing.B, []service.Frontend)) {
	for _, n := range []int{100, 1000, 10000} {
		b.Run(fmt.Sprint("services=", n), func(b *testing.B) {
			isolate(b)
			run(b, many(n))
		})
	}
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func BenchmarkColdStart(b *testing.B) {
	atEachSize(b, func(b *testing.B, all []service.Frontend) {
		var kept float64
		for b.Loop() {
			b.StopTimer()
			d := New(settings())
			must(b, d.Cleanup(b.Context()))
			before := liveHeap()
			b.StartTimer()
			must(b, d.Replace(b.Context(), all))
			b.StopTimer()
			kept = liveHeap() - before
			d.conn.Close()
			b.StartTimer()
		}
		b.ReportMetric(kept/(1<<20), "MiB-kept")
	})
}

func BenchmarkRestart(b *testing.B) {
	atEachSize(b, func(b *testing.B, all []service.Frontend) {
		d := New(settings())
		must(b, d.Replace(b.Context(), all))
		for b.Loop() {
			must(b, d.Replace(b.Context(), all))
		}
	})
}

// alternate changes one frontend back and forth.
func alternate(b *testing.B, all []service.Frontend, other service.Frontend) {
	d := New(settings())
	must(b, d.Replace(b.Context(), all))
	versions := []service.Frontend{other, all[0]}
	for i := 0; b.Loop(); i++ {
		must(b, d.Update(b.Context(), versions[i%2:][:1], nil))
	}
}

func BenchmarkEndpointReplaced(b *testing.B) {
	atEachSize(b, func(b *testing.B, all []service.Frontend) {
		other := numbered(0, 5)
		other.Backends[4].Port++
		alternate(b, all, other)
	})
}

func BenchmarkEndpointAddedOrRemoved(b *testing.B) {
	atEachSize(b, func(b *testing.B, all []service.Frontend) { alternate(b, all, numbered(0, 6)) })
}
