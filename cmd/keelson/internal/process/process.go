// Package process owns the settings of the whole process: its logger, garbage collector, OOM score and file limit.
package process

import (
	"log/slog"
	"os"
	"strconv"
	"syscall"

	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
	"k8s.io/klog/v2"

	"keelson/systemd"
)

// SetLogger sends every log line, the libraries' too, to standard error.
func SetLogger(format string, verbosity int) {
	slog.SetDefault(systemd.NewLogger(format, verbosity))
	klog.SetSlogLogger(slog.Default())
}

// TuneMemory sets up the garbage collector and gRPC for a small heap. It must run before anything uses gRPC.
func TuneMemory() {
	if os.Getenv("GOGC") == "" {
		paceCollector()
	}
	// gRPC's default buffer sizes jump from 32 KiB to 1 MiB, so each CRI list of a full node would take 1 MiB.
	experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(256, 4<<10, 16<<10, 32<<10))
}

// SetOOMScoreAdj only warns if the kernel refuses, as it may in a container. The node works without it.
func SetOOMScoreAdj(value int) {
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(value)), 0); err != nil {
		slog.Warn("Cannot apply oomScoreAdj", "value", value, "err", err)
	}
}

// SetMaxOpenFiles sets RLIMIT_NOFILE, unless limit is zero. It only warns if the kernel refuses.
func SetMaxOpenFiles(limit int64) {
	if limit == 0 {
		return
	}
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: uint64(limit), Max: uint64(limit)}); err != nil {
		slog.Warn("Cannot apply maxOpenFiles", "value", limit, "err", err)
	}
}
