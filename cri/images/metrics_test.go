package images

import (
	"fmt"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	v1 "k8s.io/api/core/v1"
)

func TestMetricsCountRequestsChecksAndRecords(t *testing.T) {
	registry := prometheus.NewRegistry()
	n := newNode(t, Options{Metrics: registry})
	n.addSecret("right")
	n.present["preloaded:latest"] = true
	for range 2 {
		_ = n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent)
	}
	for _, image := range []string{secretImage, "preloaded", "absent"} {
		_ = n.ensure(t.Context(), podWith("stranger"), image, v1.PullNever)
	}
	families, err := registry.Gather()
	expect(t, "the gathering", err, nil)
	var got strings.Builder
	for _, family := range families {
		for _, series := range family.GetMetric() {
			got.WriteString("\n" + family.GetName())
			for _, label := range series.GetLabel() {
				got.WriteString(" " + label.GetValue())
			}
			fmt.Fprint(&got, " ", series.GetCounter().GetValue()+series.GetGauge().GetValue()+float64(series.GetHistogram().GetSampleCount()))
		}
	}
	// The labels of a request are present_locally, pull_policy and pull_required.
	expect(t, "the series", got.String(), `
kubelet_image_manager_ensure_image_requests_total false ifnotpresent true 1
kubelet_image_manager_ensure_image_requests_total false never unknown 1
kubelet_image_manager_ensure_image_requests_total true ifnotpresent false 1
kubelet_image_manager_ensure_image_requests_total true never false 1
kubelet_image_manager_ensure_image_requests_total true never true 1
kubelet_image_pull_duration_seconds N/A 1
kubelet_imagemanager_image_mustpull_checks_total credentialPolicyAllowed 1
kubelet_imagemanager_image_mustpull_checks_total credentialRecordFound 1
kubelet_imagemanager_image_mustpull_checks_total mustAuthenticate 1
kubelet_imagemanager_ondisk_pulledrecords 1
kubelet_imagemanager_ondisk_pullintents 0`)
}

func TestAnImagesSizeIsLabelledByItsRange(t *testing.T) {
	for size, want := range map[uint64]string{1: "0-10MB", 10 << 20: "0-10MB", 10<<20 + 1: "10MB-100MB", 600 << 20: "500MB-1GB", 101 << 30: "GT100GB"} {
		expect(t, fmt.Sprint(size, " bytes"), sizeLabel(size), want)
	}
}
