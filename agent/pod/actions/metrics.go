package actions

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

// Metrics counts the starts of sandboxes and containers, and their failures, under the kubelet's metric names.
type Metrics struct {
	pods, podErrors                                      prometheus.Counter
	userNamespaced, userNamespacedErrors                 prometheus.Counter
	containers, containerErrors                          *prometheus.CounterVec
	imageVolumes, imageVolumesMounted, imageVolumeErrors prometheus.Counter
}

// NewMetrics adds the counters to a registry.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: "kubelet_started_" + name + "_total", Help: help}, labels)
	}
	imageVolumes := func(name, help string) prometheus.Counter {
		return promauto.With(registry).NewCounter(prometheus.CounterOpts{Name: "kubelet_image_volume_" + name + "_total", Help: help})
	}
	return &Metrics{
		pods:                 counter("pods", "Tries at creating a pod's sandbox.").With(nil),
		podErrors:            counter("pods_errors", "Tries at creating a pod's sandbox that failed.").With(nil),
		userNamespaced:       counter("user_namespaced_pods", "Tries at creating a sandbox with a user namespace.").With(nil),
		userNamespacedErrors: counter("user_namespaced_pods_errors", "Failures to create such a sandbox, or to give one of its containers a first run.").With(nil),
		containers:           counter("containers", "Tries at starting a container.", "container_type"),
		containerErrors:      counter("containers_errors", "Tries at starting a container that failed.", "container_type", "code"),
		imageVolumes:         imageVolumes("requested", "Mounts of image volumes that the runtime was asked for."),
		imageVolumesMounted:  imageVolumes("mounted_succeed", "Those of them whose container was created."),
		imageVolumeErrors:    imageVolumes("mounted_errors", "Those of them whose container failed for an image volume."),
	}
}

func (m *Metrics) sandboxTried(pod *v1.Pod, err error) {
	count := func(tries, failures prometheus.Counter) {
		tries.Inc()
		if err != nil {
			failures.Inc()
		}
	}
	count(m.pods, m.podErrors)
	if podspec.HasUserNamespace(pod) {
		count(m.userNamespaced, m.userNamespacedErrors)
	}
}

func (m *Metrics) containerFailed(r Request, reason string) {
	m.containerErrors.WithLabelValues(containerType(r), reason).Inc()
	if podspec.HasUserNamespace(r.Pod) && r.Attempt == 0 {
		m.userNamespacedErrors.Inc()
	}
}

// imageVolumesTried counts the image volumes among the mounts of a CreateContainer call.
func (m *Metrics) imageVolumesTried(mounts []*rt.Mount, err error) {
	for _, mount := range mounts {
		if mount.GetImage() == nil {
			continue
		}
		if m.imageVolumes.Inc(); err == nil {
			m.imageVolumesMounted.Inc()
		} else if strings.Contains(err.Error(), "ImageVolumeMountFailed") { // CRI's word for this cause
			m.imageVolumeErrors.Inc()
		}
	}
}

func containerType(r Request) string {
	_, role := podspec.Container(r.Pod, r.Container)
	return [...]string{podspec.Init: "init_container", podspec.Sidecar: "init_container", podspec.App: "container", podspec.Ephemeral: "ephemeral_container"}[role]
}
