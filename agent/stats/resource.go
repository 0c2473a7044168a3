package stats

import (
	"context"
	"fmt"
	"io"
	"time"

	"keelson/internal/kernelfile"
)

// WriteResource writes /metrics/resource. It fails only before it has written anything.
func (s *Stats) WriteResource(ctx context.Context, w io.Writer) error {
	n, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := n.read(&r, n.root, readOptions{})
	if err != nil {
		return fmt.Errorf("read the node's usage: %w", err)
	}
	var pods, containers []row
	for _, usage := range s.readPods(ctx, n, &r, readOptions{maxAge: scrapeMaxAge}) {
		pod := usage.cgroups.pod
		if total := usage.total(); !total.empty() {
			pods = append(pods, row{sample: &total, labels: labelSet("namespace", pod.Namespace, "pod", pod.Name)})
		}
		for i, c := range usage.cgroups.containers {
			if !usage.containers[i].empty() {
				containers = append(containers, row{sample: &usage.containers[i], labels: labelSet("container", c.name, "namespace", pod.Namespace, "pod", pod.Name), started: c.started})
			}
		}
	}

	out := newTextWriter(w)
	usage := func(level string, rows []row) {
		out.each(rows, level+"_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.", func(r *row) float64 { return r.CPU.Seconds() })
		out.each(rows, level+"_memory_working_set_bytes", gauge, "Memory in use, less inactive cache.", func(r *row) float64 { return float64(r.WorkingSet()) })
		out.each(rows, level+"_swap_usage_bytes", gauge, "Swap in use.", func(r *row) float64 { return float64(r.Swap) })
	}
	usage("container", containers)
	out.startTimes(containers)
	out.each(filterRows(containers, func(r *row) bool { return r.limits.HasSwapLimit }), "container_swap_limit_bytes", gauge, "The limit on swap.", func(r *row) float64 { return float64(r.limits.Swap) })
	usage("node", []row{{sample: &root}})
	usage("pod", pods)
	out.family("resource_scrape_error", gauge, "Always 0: a scrape that fails has status 500.")
	out.series("", "", 0, time.Time{})
	_ = out.out.Flush() // It fails only if the client has disconnected.
	return nil
}
