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

// observe records an operation's duration; defer it. Stock 1.34 inverts is_error. Here it is true for an error.
func (c *Claims) observe(operation string, start time.Time, err *error) {
	c.operations.WithLabelValues(operation, strconv.FormatBool(*err != nil)).Observe(time.Since(start).Seconds())
}

// inUseCollector counts prepared claims at each scrape, so that a driver with none left has no series.
type inUseCollector struct {
	claims      *Claims
	description *prometheus.Desc
}

func (u inUseCollector) Describe(out chan<- *prometheus.Desc) { out <- u.description }

func (u inUseCollector) Collect(out chan<- prometheus.Metric) {
	counts := map[string]float64{"<any>": 0}
	u.claims.mu.Lock()
	for _, claim := range u.claims.claims {
		if claim.prepared {
			counts["<any>"]++
			for driver := range claim.DriverState {
				counts[driver]++
			}
		}
	}
	u.claims.mu.Unlock()
	for driver, count := range counts {
		out <- prometheus.MustNewConstMetric(u.description, prometheus.GaugeValue, count, driver)
	}
}
