package pod

import (
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/internal/podspec"
)

// APIChanged takes one change to the API's pods on this node. Either may be nil.
func (p *Pool) APIChanged(before, after *v1.Pod) {
	if before != nil && after != nil && before.UID != after.UID {
		p.APIChanged(before, nil)
	}
	pod := after
	if after == nil {
		pod = before
	}
	if podspec.IsMirror(pod) {
		p.change(func() { set(p.mirrors, nameOf(pod), after) })
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	set(p.api, pod.UID, after)
	p.reconcile(pod.UID)
}

func set[K comparable](pods map[K]*v1.Pod, key K, pod *v1.Pod) {
	if pod == nil {
		delete(pods, key)
	} else {
		pods[key] = pod
	}
}

// APIRecalled says that APIChanged has been told of the pods that were last known.
// They may run, but nothing is taken for an orphan until APISynced.
func (p *Pool) APIRecalled() { p.change(func() { p.apiRestored = true }) }

// APISynced says that APIChanged has been told of every pod.
func (p *Pool) APISynced() { p.change(func() { p.apiSynced = true }) }

// SetStatic takes the whole set of static pods.
func (p *Pool) SetStatic(pods []*v1.Pod) {
	p.change(func() {
		p.static = make(map[types.UID]*v1.Pod, len(pods))
		for _, pod := range pods {
			p.static[pod.UID] = pod
		}
	})
}

// Listed implements cri.Listener.
func (p *Pool) Listed(residents map[types.UID]cri.Resident) {
	defer p.listed.Send()
	residents = maps.Clone(residents)
	p.mu.Lock()
	first := p.runtimePods == nil
	if !first {
		p.runtimePods = residents
		p.adoptOrphans()
	}
	p.mu.Unlock()
	if first {
		p.change(func() { p.runtimePods = residents })
	}
}

// Changed implements cri.Listener.
func (p *Pool) Changed(uid types.UID) {
	if w := p.worker(uid); w != nil {
		w.notify(runtimeChanged)
	}
}

// NodeChanged tells every pod that the node's network or addresses have changed.
func (p *Pool) NodeChanged() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.workers {
		w.notify(nodeChanged)
	}
}

func (p *Pool) syncMirrorPods() {
	if p.apiSynced && p.static != nil {
		// The mirror of a pod that is held for its broken manifest stays as it is.
		mirrors := slices.DeleteFunc(slices.Collect(maps.Values(p.mirrors)), func(mirror *v1.Pod) bool {
			return p.manifests.Holds(mirror.Namespace, mirror.Name) && !p.hasStatic(nameOf(mirror))
		})
		p.manifests.Mirror(slices.Collect(maps.Values(p.static)), mirrors)
	}
}

func (p *Pool) hasStatic(name types.NamespacedName) bool {
	for _, pod := range p.static {
		if nameOf(pod) == name {
			return true
		}
	}
	return false
}

// seenFormat is that of the annotation that says when the node first saw a pod.
const seenFormat = "2006-01-02T15:04:05.000000000Z07:00"

// withAPISource marks a pod as the API's, whatever its own annotations claim.
func withAPISource(pod *v1.Pod, seen time.Time) *v1.Pod {
	marked := *pod
	marked.Annotations = make(map[string]string, len(pod.Annotations)+2)
	maps.Copy(marked.Annotations, pod.Annotations)
	marked.Annotations[podspec.SourceAnnotation] = podspec.SourceAPI
	marked.Annotations[podspec.SeenAnnotation] = seen.Format(seenFormat)
	return &marked
}
