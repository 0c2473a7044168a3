package stats

import (
	"context"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
)

// A collector supplies the series of /metrics that describe the node, its pods and their PersistentVolumeClaims.
type collector struct {
	stats                          *Stats
	node, pods, containers, logged *prometheus.Desc
	claims                         [6]*prometheus.Desc
}

// Collector returns the series that belong in /metrics.
func (s *Stats) Collector() prometheus.Collector {
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, labels, nil)
	}
	c := &collector{
		stats:      s,
		node:       prometheus.NewDesc("kubelet_node_name", "Always 1, with the node's name.", nil, prometheus.Labels{"node": s.options.NodeName}),
		pods:       describe("kubelet_running_pods", "Pods that have a sandbox and have not ended."),
		containers: describe("kubelet_running_containers", "Containers that run, and those whose last run has ended.", "container_state"),
		logged:     describe("kubelet_container_log_filesystem_used_bytes", "Space that a container's logs take.", "uid", "namespace", "pod", "container"),
	}
	for i, field := range []string{"capacity_bytes", "available_bytes", "used_bytes", "inodes", "inodes_free", "inodes_used"} {
		c.claims[i] = describe("kubelet_volume_stats_"+field, "A figure of the file system on a claimed volume.", "namespace", "persistentvolumeclaim")
	}
	return c
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range append(c.claims[:], c.node, c.pods, c.containers, c.logged) {
		out <- desc
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	s := c.stats
	emit := func(desc *prometheus.Desc, value *uint64, labels ...string) {
		if value != nil {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(*value), labels...)
		}
	}
	s.requestRefresh(context.Background(), logs|claimedVolume)
	var pods, running, exited uint64
	claims := sets.New[types.NamespacedName]()
	for _, pod := range s.options.Pool.Pods() {
		if _, has := s.options.Pool.SandboxID(pod.UID); has && !podspec.IsTerminal(pod.Status.Phase) {
			pods++
		}
		instances := s.options.Pool.Containers(pod.UID)
		for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses) {
			if status.State.Terminated != nil || status.LastTerminationState.Terminated != nil {
				exited++
			}
			if runningInstance(instances, status.Name) == nil {
				continue
			}
			running++
			if used := s.disk.get(diskKey{pod.UID, logs, status.Name}); used != nil {
				emit(c.logged, used.UsedBytes, string(pod.UID), pod.Namespace, pod.Name, status.Name)
			}
		}
		for _, v := range s.options.Volumes(pod.UID) {
			claim := types.NamespacedName{Namespace: pod.Namespace, Name: v.Claim}
			if fs := s.disk.get(diskKey{pod.UID, claimedVolume, v.Name}); fs != nil && !claims.Has(claim) {
				claims.Insert(claim)
				for i, field := range []*uint64{fs.CapacityBytes, fs.AvailableBytes, fs.UsedBytes, fs.Inodes, fs.InodesFree, fs.InodesUsed} {
					emit(c.claims[i], field, claim.Namespace, claim.Name)
				}
			}
		}
	}
	emit(c.node, new(uint64(1)))
	emit(c.pods, &pods)
	emit(c.containers, &running, "running")
	emit(c.containers, &exited, "exited")
}
