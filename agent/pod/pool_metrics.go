package pod

import (
	"github.com/prometheus/client_golang/prometheus"
)

// Collector returns the series that count pods by what their workers are doing.
func (p *Pool) Collector() prometheus.Collector {
	desired := prometheus.NewDesc("kubelet_desired_pods", "Pods that a source wants on the node.", []string{"static"}, nil)
	active := prometheus.NewDesc("kubelet_active_pods", "Desired pods that were admitted and still hold resources.", []string{"static"}, nil)
	mirrors := prometheus.NewDesc("kubelet_mirror_pods", "Mirror pods in the API server.", nil, nil)
	working := prometheus.NewDesc("kubelet_working_pods", "Pods that have a worker.", []string{"lifecycle", "config", "static"}, nil)
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		type series struct {
			desc                      *prometheus.Desc
			lifecycle, config, static string
		}
		counts := map[series]float64{}
		for _, w := range p.allWorkers() {
			v, kind := w.snapshot.Load(), series{working, "sync", "desired", ""}
			if w.static {
				kind.static = "true"
			}
			switch {
			case v.isOrphan():
				kind.config, kind.static = "runtime_only", "unknown"
			case v.gone:
				kind.config = "orphan"
			case v.admitted && !v.released:
				counts[series{desc: active, static: kind.static}]++
				fallthrough
			default:
				counts[series{desc: desired, static: kind.static}]++
			}
			if v.released {
				kind.lifecycle = "terminated"
			} else if v.terminating || v.gone {
				kind.lifecycle = "terminating"
			}
			counts[kind]++
		}
		emit := func(s series, labels ...string) {
			out <- prometheus.MustNewConstMetric(s.desc, prometheus.GaugeValue, counts[s], labels...)
		}
		for _, static := range []string{"", "true"} {
			emit(series{desc: desired, static: static}, static)
			emit(series{desc: active, static: static}, static)
		}
		for _, lifecycle := range []string{"sync", "terminating", "terminated"} {
			for _, kind := range [][2]string{{"desired", ""}, {"desired", "true"}, {"orphan", ""}, {"orphan", "true"}, {"runtime_only", "unknown"}} {
				emit(series{working, lifecycle, kind[0], kind[1]}, lifecycle, kind[0], kind[1])
			}
		}
		p.mu.Lock()
		counts[series{desc: mirrors}] = float64(len(p.mirrors))
		p.mu.Unlock()
		emit(series{desc: mirrors})
	})
}
