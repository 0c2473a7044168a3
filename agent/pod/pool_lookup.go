package pod

import (
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
)

// Synced is closed once the runtime, the API server's pods and the manifests have all been listed. From then on,
// a pod that Pods lacks is not wanted on this node.
func (p *Pool) Synced() <-chan struct{} { return p.ready }

// Active returns the pods that were admitted and still hold resources, each with its current status.
func (p *Pool) Active() []*v1.Pod {
	return p.podsWhere(func(v *snapshot) bool { return v.admitted && !v.released })
}

// Pods returns the pods that have a spec, each with its current status.
func (p *Pool) Pods() []*v1.Pod {
	pods := p.podsWhere(func(v *snapshot) bool { return !v.gone })
	slices.SortFunc(pods, byAge)
	return pods
}

func (p *Pool) podsWhere(test func(*snapshot) bool) (pods []*v1.Pod) {
	for _, w := range p.allWorkers() {
		if v := w.snapshot.Load(); test(v) {
			pods = append(pods, v.pod)
		}
	}
	return pods
}

func byAge(a, b *v1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) }

// Pod finds the newest of Pods that has a name.
func (p *Pool) Pod(namespace, name string) (*v1.Pod, bool) {
	if pods := p.podsWhere(func(v *snapshot) bool { return !v.gone && v.pod.Namespace == namespace && v.pod.Name == name }); len(pods) > 0 {
		return slices.MaxFunc(pods, byAge), true
	}
	return nil, false
}

// SandboxID returns the sandbox that a pod runs in.
func (p *Pool) SandboxID(uid types.UID) (string, bool) {
	if w := p.worker(uid); w != nil {
		id := w.snapshot.Load().sandboxID
		return id, id != ""
	}
	return "", false
}

// Containers returns a pod's instances in the runtime, newest first, also those that its status does not show.
// They must not be changed.
func (p *Pool) Containers(uid types.UID) []*cri.Container {
	if w := p.worker(uid); w != nil {
		return w.snapshot.Load().runtime.Containers
	}
	return nil
}

func (p *Pool) worker(uid types.UID) *worker {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.workers[uid]
}

func (p *Pool) allWorkers() []*worker {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.workers))
}
