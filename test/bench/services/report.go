package main

import (
	"fmt"
	"strings"
	"time"
)

// results are by number of Services.
type results map[int]map[proxy]result

const rowFormat = "%-15s %12s %12s %12s %12s %12s %12s"

func heading() string {
	return fmt.Sprintf(rowFormat, "proxy", "start", "change", "connect", "direct", "resident", "peak")
}

func (r result) row(p proxy) string {
	in := func(value, unit float64, format string) string {
		if value == 0 {
			return "-"
		}
		return fmt.Sprintf(format, value/unit)
	}
	start := in(float64(r.start), float64(time.Second), "%.2f s")
	if r.startCutShort {
		start = "> " + start
	}
	return fmt.Sprintf(rowFormat, p, start, in(float64(r.change), float64(time.Millisecond), "%.1f ms"),
		in(float64(r.connect), float64(time.Microsecond), "%.1f µs"), in(float64(r.direct), float64(time.Microsecond), "%.1f µs"),
		in(float64(r.resident), 1024, "%.1f MiB"), in(float64(r.peak), 1024, "%.1f MiB"))
}

// targets are the highest ratios allowed. A zero sets no bar.
type targets struct{ start, change, growth, connect, memory float64 }

// baseSize is where a mode's change time is taken, to compare with its own at larger sizes.
const baseSize = 100

func targetsFor(p proxy, size int) targets {
	switch {
	case p == "iptables" && size == 1000:
		return targets{start: 1, change: 1, connect: 1.5, memory: 0.5}
	case p == "nftables" && size == 10_000:
		return targets{start: 0.5, change: 0.25, growth: 2, connect: 1.3, memory: 0.4}
	case p == "ebpf" && size == 10_000:
		return targets{start: 0.5, change: 0.25, growth: 2, connect: 1.05, memory: 0.4}
	}
	return targets{}
}

// A figure is a measurement. A zero value is missing.
type figure struct {
	value   float64
	atLeast bool // the true value is higher
}

// bestStock returns the lowest figure among the stock modes, and whose it is.
func bestStock(all map[proxy]result, of func(result) figure) (best figure, whose proxy) {
	whose = "stock"
	for _, p := range proxies() {
		if f := of(all[p]); p.isStock() && f.value > 0 && (best.value == 0 || f.value < best.value) {
			best, whose = f, p
		}
	}
	return best, whose
}

// rate states a ratio, its target and whether it is met.
func rate(ours, base figure, target float64) (ratio, bar, mark string) {
	bar = "no bar"
	if target > 0 {
		bar = fmt.Sprintf("≤ %g×", target)
	}
	if ours.value == 0 || base.value == 0 || ours.atLeast {
		return "-", bar, "not measured"
	}
	quotient := ours.value / base.value
	ratio = fmt.Sprintf("%.3f×", quotient)
	if base.atLeast {
		ratio = "< " + ratio
	}
	switch {
	case target == 0:
	case quotient <= target:
		mark = "met"
	case base.atLeast:
		mark = "unknown"
	default:
		mark = "MISSED"
	}
	return ratio, bar, mark
}

// comparison returns the ratios of each of Keelson's modes at one size.
func (all results) comparison(size int) string {
	var text strings.Builder
	exact := func(d time.Duration) figure { return figure{value: float64(d)} }
	for _, p := range proxies() {
		got, ran := all[size][p]
		if !ran || p.isStock() {
			continue
		}
		line := func(name string, ours, base figure, target float64) {
			ratio, bar, mark := rate(ours, base, target)
			text.WriteString(strings.TrimRight(fmt.Sprintf("%-9s %-34s %10s   %-8s %s", p, name, ratio, bar, mark), " ") + "\n")
		}
		againstStock := func(name string, target float64, of func(result) figure) {
			base, whose := bestStock(all[size], of)
			line(name+" / "+string(whose), of(got), base, target)
		}
		bars := targetsFor(p, size)
		againstStock("start", bars.start, func(r result) figure { return figure{float64(r.start), r.startCutShort} })
		againstStock("change", bars.change, func(r result) figure { return exact(r.change) })
		if size > baseSize {
			line(fmt.Sprint("change / itself at ", baseSize), exact(got.change), exact(all[baseSize][p].change), bars.growth)
		}
		line("connect / direct", exact(got.connect), exact(got.direct), bars.connect)
		againstStock("resident memory", bars.memory, func(r result) figure { return figure{value: float64(r.resident)} })
	}
	return text.String()
}
