package actions

import (
	"context"
	"errors"

	"k8s.io/apimachinery/pkg/types"

	"keelson/agent/pod/plan"
	"keelson/agent/pod/poddir"
	"keelson/cri/logs"
	"keelson/cri/spec"
	"keelson/internal/podspec"
	"keelson/internal/safepath"
)

// Purge deletes all that is left of a released pod: its containers, sandboxes, logs and folder.
type Purge struct {
	Containers *RemoveContainer
	Sandboxes  *RemoveSandbox
	Volumes    interface{ RemovePodDir(types.UID) error }
	PodLogsDir string
}

func (a *Purge) Run(ctx context.Context, r Request) (Update, error) {
	for _, instance := range r.State.Runtime.Containers {
		r.ID = instance.ID
		if _, err := a.Containers.Run(ctx, r); err != nil {
			return nil, err
		}
	}
	for _, sandbox := range r.State.Runtime.Sandboxes {
		r.ID = sandbox.ID
		if _, err := a.Sandboxes.Run(ctx, r); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(a.removeLogs(ctx, r), a.Volumes.RemovePodDir(r.Pod.UID)); err != nil {
		return nil, err
	}
	// A log that was kept has a link, and no instance to name it. An orphan has no spec to tell whether it has such logs.
	if podspec.MayRestartAll(r.Pod) || r.Pod.Spec.RestartPolicy == "" {
		if err := logs.RemoveDanglingLinks(a.Containers.LogLinksDir); err != nil {
			return nil, err
		}
	}
	return func(m *plan.Memory) { m.Purged = true }, nil
}

// removeLogs builds the folder's path only from a name that the API server has validated. Any other
// name comes from a label or a file, so the folder is searched for by the pod's UID.
func (a *Purge) removeLogs(ctx context.Context, r Request) error {
	if !r.Static && r.Pod.ResourceVersion != "" {
		return safepath.RemoveAll(ctx, spec.PodLogDir(a.PodLogsDir, r.Pod.Namespace, r.Pod.Name, r.Pod.UID))
	}
	dirs, err := poddir.LogDirs(a.PodLogsDir)
	for _, dir := range dirs[r.Pod.UID] {
		err = errors.Join(err, safepath.RemoveAll(ctx, dir))
	}
	return err
}
