package main

import (
	"log/slog"
	"os"
	"runtime/debug"
	"strconv"
	"syscall"

	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
	"k8s.io/klog/v2"

	"keelson/systemd"
)

// setLogger sends every log line, the libraries' too, to standard error.
func setLogger(format string, verbosity int) {
	slog.SetDefault(systemd.NewLogger(format, verbosity))
	klog.SetSlogLogger(slog.Default())
}

// spareMemory suits the libraries to a small heap. It must run before anything uses gRPC.
func spareMemory() {
	// The live heap is a few megabytes, so collecting twice as often costs little, and saves half of that again.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}
	// gRPC's own tiers go from 32 KiB straight to 1 MiB, which each list of a full node would take.
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(256, 4<<10, 16<<10, 32<<10))
}

// setProcessLimits only warns if the kernel refuses, as it may in a container:
// the node works without either.
func setProcessLimits(oomScoreAdj int32, maxOpenFiles int64) {
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(int(oomScoreAdj))), 0); err != nil {
		slog.Warn("Cannot apply oomScoreAdj", "value", oomScoreAdj, "err", err)
	}
	if maxOpenFiles == 0 {
		return
	}
	limit := syscall.Rlimit{Cur: uint64(maxOpenFiles), Max: uint64(maxOpenFiles)}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		slog.Warn("Cannot apply maxOpenFiles", "value", maxOpenFiles, "err", err)
	}
}
