package dra

import (
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

func durations(registry prometheus.Registerer, name, help string, labels ...string) *prometheus.HistogramVec {
	return promauto.With(registry).NewHistogramVec(
		prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBucketsRange(0.1, 40, 15)}, labels)
}

// observe is deferred by an operation. Stock 1.34 sets is_error the wrong way round; here it means what it says.
func (c *Claims) observe(operation string, start time.Time, err *error) {
	c.operations.WithLabelValues(operation, strconv.FormatBool(*err != nil)).Observe(time.Since(start).Seconds())
}

// inUse counts at each scrape, so that a driver with no claims left has no series.
type inUse struct {
	claims      *Claims
	description *prometheus.Desc
}

func (u inUse) Describe(out chan<- *prometheus.Desc) { out <- u.description }

func (u inUse) Collect(out chan<- prometheus.Metric) {
	counts := map[string]float64{"<any>": 0}
	u.claims.mu.Lock()
	for _, held := range u.claims.claims {
		if held.prepared {
			counts["<any>"]++
			for driver := range held.DriverState {
				counts[driver]++
			}
		}
	}
	u.claims.mu.Unlock()
	for driver, count := range counts {
		out <- prometheus.MustNewConstMetric(u.description, prometheus.GaugeValue, count, driver)
	}
}
