package pod

import (
	"errors"
	"log/slog"
	"maps"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/poddir"
	"keelson/cri"
	"keelson/cri/logs"
	"keelson/internal/podspec"
)

// adoptOrphans starts a worker to terminate each pod that is in the runtime and has no spec, but only once the
// source that could have it has been listed. The caller holds the lock.
func (p *Pool) adoptOrphans() {
	if p.static == nil || !p.canStartWorkers() {
		return
	}
	for uid, listed := range p.runtimePods {
		if listed.Static && !p.deps.Manifests.Holds(listed.Namespace, listed.Name) || !listed.Static && p.apiSynced {
			p.adoptOrphan(uid, listed)
		}
	}
}

func (p *Pool) adoptOrphan(uid types.UID, listed cri.ListedPod) {
	if !p.canStartWorkers() || p.workers[uid] != nil || p.static[uid] != nil || p.api[uid] != nil {
		return
	}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: listed.Namespace, Name: listed.Name, UID: uid}}
	if listed.Static {
		pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	}
	slog.Info("Removing a pod that no source has", "pod", podspec.Name(pod).String(), "uid", uid)
	w := p.addWorker(pod, listed.Static, listed.SandboxReady)
	w.markGone()
	p.startWorker(w)
}

// adoptLeftovers finds the orphans that have only a folder, a cgroup or a device left. It runs once: from then on
// each pod has a worker until nothing of it is left.
func (p *Pool) adoptLeftovers() {
	d := p.deps
	folders, foldersErr := d.Volumes.PodDirs()
	cgroups, cgroupsErr := d.Cgroups.Pods()
	uids := slices.Concat(folders, cgroups, d.Resources.Pods())
	if d.Claims != nil {
		uids = append(uids, d.Claims.Pods()...)
	}
	logDirs, logsErr := poddir.LogDirs(d.Spec.PodLogsDir)
	if err := errors.Join(foldersErr, cgroupsErr, logsErr, logs.RemoveDanglingLinks(d.LogLinksDir)); err != nil {
		slog.Warn("Cannot look everywhere for what deleted pods left behind", "err", err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, uid := range slices.AppendSeq(uids, maps.Keys(logDirs)) {
		if _, listed := p.runtimePods[uid]; !listed {
			p.adoptOrphan(uid, cri.ListedPod{})
		}
	}
}
