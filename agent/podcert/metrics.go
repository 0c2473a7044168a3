package podcert

import (
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var states = prometheus.NewDesc("kubelet_podcertificate_states", "How many podCertificate sources are in each state.", []string{"signer_name", "state"}, nil)

// state returns one of the values of stock's label.
func (p progress) state(now time.Time) string {
	switch {
	case p.refusal != nil:
		return strings.ToLower(p.refusal.condition)
	case p.held == nil:
		return "not_yet_issued"
	case now.After(p.held.notAfter):
		return "expired"
	case now.After(p.held.refreshAt.Add(overdueAfter)):
		return "overdue_for_refresh"
	default:
		return "fresh"
	}
}

func (s *Store) Describe(out chan<- *prometheus.Desc) { out <- states }

func (s *Store) Collect(out chan<- prometheus.Metric) {
	counts := map[[2]string]float64{}
	s.mu.Lock()
	for _, p := range s.pods {
		for _, c := range p.sources {
			counts[[2]string{c.spec.SignerName, c.state(time.Now())}]++
		}
	}
	s.mu.Unlock()
	for labels, count := range counts {
		out <- prometheus.MustNewConstMetric(states, prometheus.GaugeValue, count, labels[:]...)
	}
}
