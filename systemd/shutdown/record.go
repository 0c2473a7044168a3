package shutdown

import (
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"keelson/internal/atomicfile"
)

// A record keeps the last shutdown's times in stock's file, for the metrics after the next boot.
type record struct {
	path       string
	start, end prometheus.Gauge
}

type times struct {
	Start time.Time `json:"startTime"`
	End   time.Time `json:"endTime"`
}

func newRecord(rootDir string, metrics prometheus.Registerer) *record {
	gauge := func(moment string) prometheus.Gauge {
		return promauto.With(metrics).NewGauge(prometheus.GaugeOpts{
			Name: "kubelet_graceful_shutdown_" + moment + "_time_seconds", Help: "The " + moment + " of the last graceful shutdown, in Unix time.",
		})
	}
	r := &record{filepath.Join(rootDir, "graceful_node_shutdown_state"), gauge("start"), gauge("end")}
	var last times
	data, err := os.ReadFile(r.path)
	if err == nil {
		err = json.Unmarshal(data, &last)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		slog.Warn("Cannot read the last shutdown's times", "path", r.path, "err", err)
	}
	r.setMetrics(last)
	return r
}

func (r *record) setMetrics(t times) {
	r.start.Set(float64(max(t.Start.Unix(), 0)))
	r.end.Set(float64(max(t.End.Unix(), 0)))
}

func (r *record) save(t times) {
	r.setMetrics(t)
	data, err := json.Marshal(t)
	if err == nil {
		err = atomicfile.Write(r.path, data, 0o644)
	}
	if err != nil {
		slog.Warn("Cannot record the shutdown's times", "err", err)
	}
}
