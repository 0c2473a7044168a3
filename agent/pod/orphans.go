package pod

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
	"keelson/cri/logs"
	"keelson/internal/podspec"
)

// adoptOrphans takes down what runs with no spec, but only once the source that
// could vouch for it has been heard. The caller holds the lock.
func (p *Pool) adoptOrphans() {
	if p.static == nil {
		return
	}
	for uid, resident := range p.runtimePods {
		if resident.Static && !p.manifests.Holds(resident.Namespace, resident.Name) || !resident.Static && p.apiSynced {
			p.adoptOrphan(uid, resident)
		}
	}
}

func (p *Pool) adoptOrphan(uid types.UID, resident cri.Resident) {
	if !p.canStartWorkers() || p.workers[uid] != nil || p.static[uid] != nil || p.api[uid] != nil {
		return
	}
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: resident.Namespace, Name: resident.Name, UID: uid}}
	if resident.Static {
		pod.Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceFile}
	}
	slog.Info("Removing a pod that no source has", "pod", nameOf(pod).String(), "uid", uid)
	w := p.addWorker(pod, resident.Static, resident.Live)
	w.markGone()
	p.startWorker(w)
}

// adoptLeftovers finds the pods that left only a folder, a cgroup or a device behind. Once is
// enough: from then on each pod has a worker until nothing of it is left.
func (p *Pool) adoptLeftovers() {
	m := p.deps
	folders, foldersErr := m.Volumes.PodDirs()
	cgroups, cgroupsErr := m.Cgroups.Pods()
	assignees := m.assignees()
	logFolders, logsErr := podLogDirs(m.Spec.PodLogsDir)
	if err := errors.Join(foldersErr, cgroupsErr, logsErr, logs.RemoveDanglingLinks(m.LogLinksDir)); err != nil {
		slog.Warn("Cannot look everywhere for what deleted pods left behind", "err", err)
	}
	for _, folder := range logFolders {
		folders = append(folders, folder.uid)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	for _, uid := range slices.Concat(folders, cgroups, assignees) {
		if _, resident := p.runtimePods[uid]; !resident {
			p.adoptOrphan(uid, cri.Resident{})
		}
	}
}

// A logDir is the folder of one pod's logs, named <namespace>_<name>_<uid>.
type logDir struct {
	name string
	uid  types.UID
}

func podLogDirs(root string) ([]logDir, error) {
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var dirs []logDir
	for _, entry := range entries {
		if parts := strings.Split(entry.Name(), "_"); entry.IsDir() && len(parts) == 3 && parts[2] != "" {
			dirs = append(dirs, logDir{entry.Name(), types.UID(parts[2])})
		}
	}
	return dirs, nil
}

// recall rebuilds, from what the runtime recorded, enough of a lost spec to stop
// its containers with their hooks and grace period.
func recall(pod *v1.Pod, held cri.Pod) *v1.Pod {
	recalled := *pod
	for _, run := range held.Containers {
		if c, _ := podspec.Container(&recalled, run.Name); c == nil {
			recalled.Spec.Containers = append(recalled.Spec.Containers,
				v1.Container{Name: run.Name, Ports: run.Ports, Lifecycle: &v1.Lifecycle{PreStop: run.PreStop}})
			recalled.Spec.TerminationGracePeriodSeconds = run.GracePeriod
		}
	}
	return &recalled
}
