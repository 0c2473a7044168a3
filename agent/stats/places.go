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

// A place is a cgroup that is reported. Its path is "" if there is none to read.
type place struct {
	path    string
	started time.Time
	rate    *rate
	// last is kept only for a pod's cgroups, whose limits change only with the pod.
	ofPod bool
	last  atomic.Pointer[reading]
}

func newPlace(path string, started time.Time, ofPod bool) *place {
	origin := mark{at: started}
	return &place{path: path, started: started, rate: &rate{older: origin, newer: origin}, ofPod: ofPod}
}

// A containerPlace is a running container, or a sandbox, which has no name.
type containerPlace struct {
	name, id, image string
	*place
}

// podPlaces are the cgroups of one version of a pod. They never change.
type podPlaces struct {
	pod *v1.Pod
	*place
	sandbox    containerPlace
	containers []containerPlace
	// held also has the containers that do not run.
	held  []*cri.Container
	files *podFiles
}

// sandboxes returns, for each sandbox that has containers, the ID of one of them.
func (p *podPlaces) sandboxes() map[string]string {
	all := map[string]string{}
	for _, c := range p.held {
		all[c.SandboxID] = c.ID
	}
	return all
}

// running reports whether a pod has anything in the runtime that uses the node.
func (p *podPlaces) running() bool {
	return len(p.containers) > 0 || p.sandbox.id != "" && !podspec.IsTerminal(p.pod.Status.Phase)
}

func statuses(pod *v1.Pod) []v1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses, pod.Status.EphemeralContainerStatuses)
}

// runningRun returns the run of a container that has a process, or nil.
func runningRun(held []*cri.Container, name string) *cri.Container {
	if i := slices.IndexFunc(held, func(c *cri.Container) bool { return c.Name == name && c.Running() }); i >= 0 {
		return held[i]
	}
	return nil
}

// findPod looks for a pod's cgroups. Those that before has too keep their rates.
func (m *machine) findPod(pod *v1.Pod, sandboxID string, held []*cri.Container, before *podPlaces) *podPlaces {
	started := pod.CreationTimestamp.Time
	if pod.Status.StartTime != nil {
		started = pod.Status.StartTime.Time
	}
	found := &podPlaces{pod: pod, place: newPlace(m.tree.Parent(pod), started, true), held: held}
	var known []containerPlace
	if before != nil {
		found.rate, known = before.rate, append(slices.Clip(before.containers), before.sandbox)
		found.files = before.files
	} else {
		found.files = &podFiles{walks: make(chan struct{}, walksPerPod)}
	}
	for id := range found.files.infos.Range {
		if !slices.ContainsFunc(held, func(c *cri.Container) bool { return c.ID == id }) {
			found.files.infos.Delete(id)
		}
	}
	find := func(name, id, image string, started time.Time) containerPlace {
		c := containerPlace{name, id, image, newPlace(m.Container(found.path, id), started, true)}
		if i := slices.IndexFunc(known, func(k containerPlace) bool { return k.id == id }); i >= 0 {
			c.rate = known[i].rate
		}
		return c
	}
	found.sandbox = find("", sandboxID, "", started)
	for c := range podspec.Containers(pod) {
		if run := runningRun(held, c.Name); run != nil {
			found.containers = append(found.containers, find(c.Name, run.ID, run.Image, run.StartedAt))
		}
	}
	return found
}

// locate returns the cgroups of pods, and forgets the pods that have left the node.
func (s *Stats) locate(m *machine, pods []*v1.Pod) []*podPlaces {
	present := sets.New[types.UID]()
	for _, pod := range slices.Concat(pods, s.options.Pool.Pods()) {
		present.Insert(pod.UID)
	}
	s.disk.keep(present)
	all := make([]*podPlaces, len(pods))
	s.mu.Lock()
	maps.DeleteFunc(s.pods, func(uid types.UID, _ *podPlaces) bool { return !present.Has(uid) })
	for i, pod := range pods {
		all[i] = s.pods[pod.UID]
	}
	s.mu.Unlock()
	for i, pod := range pods {
		if all[i] == nil || all[i].pod != pod {
			sandboxID, _ := s.options.Pool.SandboxID(pod.UID)
			all[i] = m.findPod(pod, sandboxID, s.options.Pool.Containers(pod.UID), all[i])
			s.mu.Lock()
			s.pods[pod.UID] = all[i]
			s.mu.Unlock()
		}
	}
	return all
}

// runningPods returns the pods that the routes report.
func (s *Stats) runningPods(m *machine) []*podPlaces {
	all := slices.DeleteFunc(s.locate(m, s.options.Pool.Pods()), func(p *podPlaces) bool { return !p.running() })
	// A pod that is on its way out may share its name with the next. A series may appear only once.
	seen := sets.New[types.NamespacedName]()
	slices.Reverse(all)
	return slices.DeleteFunc(all, func(p *podPlaces) bool {
		name := types.NamespacedName{Namespace: p.pod.Namespace, Name: p.pod.Name}
		defer seen.Insert(name)
		return seen.Has(name)
	})
}

// rateWindow is the least time over which CPU use is averaged, once a cgroup is that old.
const rateWindow = 10 * time.Second

// A rate turns the readings of a CPU counter, whenever they come, into cores.
type rate struct {
	mu           sync.Mutex
	older, newer mark
}

type mark struct {
	at   time.Time
	used time.Duration
}

// nanoCores takes a reading and returns the average since an earlier one, or since the start.
func (r *rate) nanoCores(now mark) uint64 {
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
