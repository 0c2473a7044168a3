package main

import (
	"log/slog"
	"os"
	"strconv"
	"syscall"

	"k8s.io/klog/v2"

	"keelson/systemd"
)

// setLogger sends every log line, the libraries' too, to standard error.
func setLogger(format string, verbosity int) {
	slog.SetDefault(systemd.NewLogger(format, verbosity))
	klog.SetSlogLogger(slog.Default())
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
