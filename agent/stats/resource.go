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
	m, err := s.cgroups(ctx)
	if err != nil {
		return err
	}
	var r kernelfile.Reader
	defer r.Close()
	root, err := m.read(&r, m.root, need{})
	if err != nil {
		return fmt.Errorf("read the node's usage: %w", err)
	}
	var pods, containers []row
	for _, read := range s.readPods(ctx, m, &r, need{maxAge: shareFor}) {
		pod := read.places.pod
		if total := read.total(); !total.blank() {
			pods = append(pods, row{reading: &total, labels: labelSet("namespace", pod.Namespace, "pod", pod.Name)})
		}
		for i, c := range read.places.containers {
			if !read.containers[i].blank() {
				containers = append(containers, row{reading: &read.containers[i], labels: labelSet("container", c.name, "namespace", pod.Namespace, "pod", pod.Name), started: c.started})
			}
		}
	}

	p := newPage(w)
	usage := func(level string, rows []row) {
		p.each(rows, level+"_cpu_usage_seconds_total", counter, "CPU time used, in core-seconds.", func(r *row) float64 { return r.CPU.Seconds() })
		p.each(rows, level+"_memory_working_set_bytes", gauge, "Memory in use, less inactive cache.", func(r *row) float64 { return float64(r.WorkingSet()) })
		p.each(rows, level+"_swap_usage_bytes", gauge, "Swap in use.", func(r *row) float64 { return float64(r.Swap) })
	}
	usage("container", containers)
	p.startTimes(containers)
	p.each(where(containers, func(r *row) bool { return r.bounds.SwapBounded }), "container_swap_limit_bytes", gauge, "The limit on swap.", func(r *row) float64 { return float64(r.bounds.Swap) })
	usage("node", []row{{reading: &root}})
	usage("pod", pods)
	p.family("resource_scrape_error", gauge, "Always 0: a scrape that fails has status 500.")
	p.sample("", "", 0, time.Time{})
	_ = p.out.Flush() // A client that has left needs no reply.
	return nil
}
