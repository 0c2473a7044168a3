package csi

import (
	"errors"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"
)

// labelMetrics count the outcomes of chooseContext. They are gauges, as stock's are, though they only rise.
type labelMetrics struct {
	admitted *prometheus.GaugeVec
	// These are keyed by whether the problem has kept the volume from its pod.
	badLabel, mixedLabels, conflicts map[bool]*prometheus.GaugeVec
}

func newLabelMetrics(registry prometheus.Registerer) labelMetrics {
	gauge := func(name, help string, labels ...string) *prometheus.GaugeVec {
		return promauto.With(registry).NewGaugeVec(prometheus.GaugeOpts{Name: "volume_manager_selinux_" + name + "_total", Help: help}, append(labels, "access_mode"))
	}
	problem := func(name, cause string, labels ...string) map[bool]*prometheus.GaugeVec {
		return map[bool]*prometheus.GaugeVec{
			true:  gauge(name+"_errors", "Tries at mounting a volume that failed, because "+cause+".", labels...),
			false: gauge(name+"_warnings", "Mounts that would fail with the feature SELinuxMount, because "+cause+".", labels...),
		}
	}
	return labelMetrics{
		admitted:    gauge("volumes_admitted", "Volumes that were mounted with an SELinux label, or would be with the feature SELinuxMount.", "volume_plugin"),
		badLabel:    problem("container", "a container's seLinuxOptions give no valid label"),
		mixedLabels: problem("pod_context_mismatch", "the pod's containers have different SELinux labels"),
		conflicts:   problem("volume_context_mismatch", "another pod uses it with another SELinux label", "volume_plugin"),
	}
}

func (m labelMetrics) countProblem(r Request, problem error, refused bool) {
	switch {
	case errors.Is(problem, errBadLabel):
		m.badLabel[refused].WithLabelValues(accessModeLabel(r)).Inc()
	case errors.Is(problem, errMixedLabels):
		m.mixedLabels[refused].WithLabelValues(accessModeLabel(r)).Inc()
	default:
		m.conflicts[refused].WithLabelValues(metricPlugin(r), accessModeLabel(r)).Inc()
	}
}

func (m labelMetrics) countAdmitted(r Request) {
	m.admitted.WithLabelValues(metricPlugin(r), accessModeLabel(r)).Inc()
}

// metricPlugin differs from Request.Plugin, as stock's label of these metrics does from that of its others.
func metricPlugin(r Request) string { return Plugin + "/" + r.volumeID().driver }

// accessModeLabel abbreviates the widest of a volume's access modes.
func accessModeLabel(r Request) string {
	switch modes := r.accessModes(); {
	case slices.Contains(modes, v1.ReadWriteMany):
		return "RWX"
	case slices.Contains(modes, v1.ReadOnlyMany):
		return "ROX"
	case slices.Contains(modes, v1.ReadWriteOnce):
		return "RWO"
	}
	return "RWOP"
}
