package stats

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/cri"
	"keelson/internal/podspec"
)

// A cgroupInfo is a cgroup that is reported. Its path is "" if there is none to read.
type cgroupInfo struct {
	path    string
	started time.Time
	rate    *cpuRate
	// last is cached only if ofPod: the limits of a pod's cgroups change only when the pod object does.
	ofPod bool
	last  atomic.Pointer[sample]
	// descriptors is set only for containers.
	descriptors atomic.Pointer[descriptors]
}

func newCgroupInfo(path string, started time.Time, ofPod bool) *cgroupInfo {
	origin := cpuSample{at: started}
	return &cgroupInfo{path: path, started: started, rate: &cpuRate{older: origin, newer: origin}, ofPod: ofPod}
}

// A containerCgroup is the cgroup of a running container, of a system container, or of a sandbox, whose name is "".
type containerCgroup struct {
	name, id, image string
	*cgroupInfo
}

// podCgroups are the cgroups of one version of a pod object. They never change.
type podCgroups struct {
	pod *v1.Pod
	*cgroupInfo
	sandbox    containerCgroup
	containers []containerCgroup
	// instances are all of the pod's containers in the runtime, running or not.
	instances []*cri.Container
	files     *podDiskState
	// sandboxInfo is nil until it is needed.
	sandboxInfo atomic.Pointer[sandboxInfo]
}

// sandboxes returns, for each sandbox that has containers, the ID of one of them.
func (p *podCgroups) sandboxes() map[string]string {
	all := map[string]string{}
	for _, c := range p.instances {
		all[c.SandboxID] = c.ID
	}
	return all
}

func runningInstance(instances []*cri.Container, name string) *cri.Container {
	if i := slices.IndexFunc(instances, func(c *cri.Container) bool { return c.Name == name && c.Running() }); i >= 0 {
		return instances[i]
	}
	return nil
}

// findPod looks up a pod's cgroups. Those that are also in before keep their CPU rates.
func (n *nodeCgroups) findPod(pod *v1.Pod, sandboxID string, instances []*cri.Container, before *podCgroups) *podCgroups {
	started := pod.CreationTimestamp.Time
	if pod.Status.StartTime != nil {
		started = pod.Status.StartTime.Time
	}
	found := &podCgroups{pod: pod, cgroupInfo: newCgroupInfo(n.tree.Parent(pod), started, true), instances: instances}
	var known []containerCgroup
	if before != nil {
		found.rate, known = before.rate, append(slices.Clip(before.containers), before.sandbox)
		found.files = before.files
		if before.sandbox.id == sandboxID {
			found.sandboxInfo.Store(before.sandboxInfo.Load())
		}
	} else {
		found.files = &podDiskState{walks: make(chan struct{}, walksPerPod)}
	}
	for id := range found.files.infos.Range {
		if !slices.ContainsFunc(instances, func(c *cri.Container) bool { return c.ID == id }) {
			found.files.infos.Delete(id)
		}
	}
	find := func(name, id, image string, started time.Time) containerCgroup {
		c := containerCgroup{name, id, image, newCgroupInfo(n.Container(found.path, id), started, true)}
		if i := slices.IndexFunc(known, func(k containerCgroup) bool { return k.id == id }); i >= 0 {
			c.rate = known[i].rate
		}
		return c
	}
	found.sandbox = find("", sandboxID, "", started)
	for c := range podspec.Containers(pod) {
		if instance := runningInstance(instances, c.Name); instance != nil {
			found.containers = append(found.containers, find(c.Name, instance.ID, instance.Image, instance.StartedAt))
		}
	}
	return found
}

// locate returns the cgroups of pods, and forgets the pods that have left the node.
func (s *Stats) locate(n *nodeCgroups, pods []*v1.Pod) []*podCgroups {
	present := sets.New[types.UID]()
	for _, pod := range slices.Concat(pods, s.options.Pool.Pods()) {
		present.Insert(pod.UID)
	}
	s.disk.drop(func(k diskKey) bool { return k.pod != "" && !present.Has(k.pod) })
	all := make([]*podCgroups, len(pods))
	s.mu.Lock()
	maps.DeleteFunc(s.pods, func(uid types.UID, _ *podCgroups) bool { return !present.Has(uid) })
	for i, pod := range pods {
		all[i] = s.pods[pod.UID]
	}
	s.mu.Unlock()
	for i, pod := range pods {
		if all[i] == nil || all[i].pod != pod {
			sandboxID, _ := s.options.Pool.SandboxID(pod.UID)
			all[i] = n.findPod(pod, sandboxID, s.options.Pool.Containers(pod.UID), all[i])
			s.mu.Lock()
			s.pods[pod.UID] = all[i]
			s.mu.Unlock()
		}
	}
	return all
}

// runningPods returns the pods that the HTTP routes report: those with a running container, and unfinished ones with a sandbox.
func (s *Stats) runningPods(n *nodeCgroups) []*podCgroups {
	all := s.locate(n, s.options.Pool.Pods())
	// A terminating pod may share its name with its replacement, and a series may appear only once.
	seen := sets.New[types.NamespacedName]()
	slices.Reverse(all)
	return slices.DeleteFunc(all, func(p *podCgroups) bool {
		if len(p.containers) == 0 && (p.sandbox.id == "" || podspec.IsTerminal(p.pod.Status.Phase)) {
			return true
		}
		defer seen.Insert(podspec.Name(p.pod))
		return seen.Has(podspec.Name(p.pod))
	})
}

// rateWindow is the least time over which CPU use is averaged, once a cgroup is that old.
const rateWindow = 10 * time.Second

// A cpuRate computes CPU usage from samples of a cumulative counter that come at irregular times.
type cpuRate struct {
	mu           sync.Mutex
	older, newer cpuSample
}

type cpuSample struct {
	at   time.Time
	used time.Duration
}

// nanoCores records a sample and returns the average since an earlier one, or since the cgroup's start.
func (r *cpuRate) nanoCores(now cpuSample) uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.at.Sub(r.newer.at) >= rateWindow {
		r.older, r.newer = r.newer, now
	}
	used, elapsed := now.used-r.older.used, now.at.Sub(r.older.at)
	if used <= 0 || elapsed <= 0 {
		return 0
	}
	return uint64(float64(used) / elapsed.Seconds())
}
