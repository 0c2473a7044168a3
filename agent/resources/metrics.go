package resources

import (
	"errors"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/cpuset"

	"keelson/agent/resources/topology"
	"keelson/cri/spec"
)

// The boundaries that an allocation may be aligned to, as stock's series name them.
const (
	numaNode    = "numa_node"
	physicalCPU = "physical_cpu"
	uncoreCache = "uncore_cache"
)

// metrics count the tries at allocating to pods that have not run, under the names of stock's managers.
type metrics struct {
	options                 Options
	cpus, memory, admission tries
	admissionTime           prometheus.Histogram
	aligned, misaligned     *prometheus.CounterVec
}

type tries struct{ all, failed prometheus.Counter }

func (t tries) count(err error) {
	t.all.Inc()
	if err != nil {
		t.failed.Inc()
	}
}

func newMetrics(o Options) *metrics {
	factory := promauto.With(o.Metrics)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: "kubelet_" + name, Help: help}, labels)
	}
	triesAt := func(name, what string) tries {
		return tries{counter(name+"_requests_total", "Tries at "+what+".").With(nil), counter(name+"_errors_total", "Failures at "+what+".").With(nil)}
	}
	m := &metrics{
		options:    o,
		cpus:       triesAt("cpu_manager_pinning", "giving a container exclusive CPUs"),
		memory:     triesAt("memory_manager_pinning", "pinning a container's memory"),
		admission:  triesAt("topology_manager_admission", "aligning a pod's resources"),
		aligned:    counter("container_aligned_compute_resources_count", "Allocations that a policy has aligned.", "scope", "boundary"),
		misaligned: counter("container_aligned_compute_resources_failure_count", "Allocations that a policy could not align.", "scope", "boundary"),
		admissionTime: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "kubelet_topology_manager_admission_duration_ms", Help: "Time to align and allocate a pod's resources.", Buckets: prometheus.ExponentialBuckets(0.05, 2, 15),
		}),
	}
	startAtZero := func(scope, boundary string) {
		m.aligned.WithLabelValues(scope, boundary)
		m.misaligned.WithLabelValues(scope, boundary)
	}
	if o.Topology != nil {
		startAtZero("container", numaNode)
		startAtZero("pod", numaNode)
	}
	if o.CPUs == nil {
		return m
	}
	if o.CPUs.FullPCPUsOnly {
		startAtZero("container", physicalCPU)
	}
	if o.CPUs.AlignByUncoreCache {
		startAtZero("container", uncoreCache)
	}
	for _, node := range o.Machine.Nodes {
		factory.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "kubelet_cpu_manager_allocation_per_numa", Help: "The exclusive CPUs on a NUMA node.", ConstLabels: prometheus.Labels{numaNode: strconv.Itoa(node.ID)},
		}, func() (count float64) {
			for _, cpu := range m.describe(o.CPUs.Allocatable().Difference(o.CPUs.Shared())) {
				if cpu.Node == node.ID {
					count++
				}
			}
			return count
		})
	}
	return m
}

func (m *metrics) describe(ids cpuset.CPUSet) (cpus []topology.CPU) {
	for _, cpu := range m.options.Machine.CPUs {
		if ids.Contains(cpu.ID) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus
}

func (m *metrics) podTried(began time.Time, err error) {
	if m.options.Topology != nil {
		m.admission.count(err)
		m.admissionTime.Observe(time.Since(began).Seconds() * 1000)
	}
}

// alignmentTried takes the hint that the topology policy chose for a container, or for the pod if c is nil.
func (m *metrics) alignmentTried(c *v1.Container, affinity topology.Hint, err error) {
	scope := "container"
	if c == nil {
		scope = "pod"
	}
	if err != nil {
		m.misaligned.WithLabelValues(scope, numaNode).Inc()
	} else if affinity.Preferred {
		m.aligned.WithLabelValues(scope, numaNode).Inc()
	}
}

// Rejected counts a pod that the node has no room for as a failure to pin it. Stock tries to pin before it looks for room.
func (r *Resources) Rejected(pod *v1.Pod, reason string) {
	err := errors.New(reason)
	switch o := r.options; {
	case reason == "OutOfcpu" && o.CPUs != nil && o.CPUs.Needs(pod):
		r.metrics.cpus.count(err)
	case reason == "OutOfmemory" && o.Memory != nil && o.Memory.Needs(pod):
		r.metrics.memory.count(err)
	}
}

func (m *metrics) containerTried(provider topology.Provider, pod *v1.Pod, c *v1.Container, err error) {
	policy := m.options.CPUs
	if provider != topology.Provider(policy) {
		m.memory.count(err)
		return
	}
	if spec.ExclusiveCPUs(pod, c) == 0 {
		return
	}
	m.cpus.count(err)
	if rejection, ok := errors.AsType[*topology.AdmissionError](err); ok && rejection.Reason == topology.ReasonSMT {
		m.misaligned.WithLabelValues("container", physicalCPU).Inc()
	} else if err == nil && policy.FullPCPUsOnly {
		m.aligned.WithLabelValues("container", physicalCPU).Inc()
	}
	caches := sets.New[int]()
	for _, cpu := range m.describe(policy.Assigned(pod.UID, c.Name)) {
		caches.Insert(cpu.Cache)
	}
	if policy.AlignByUncoreCache && len(caches) == 1 {
		m.aligned.WithLabelValues("container", uncoreCache).Inc()
	}
}
