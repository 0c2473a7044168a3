package actions

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/cri"
	"keelson/cri/logs"
)

// RemoveContainer deletes an instance that does not run, with its logs and its termination message.
type RemoveContainer struct {
	Runtime     Runtime
	Logs        interface{ Forget(containerID string) }
	LogLinksDir string
}

// Run deletes the files first, because only the runtime's record of the instance has their paths.
func (a *RemoveContainer) Run(ctx context.Context, r Request) (Update, error) {
	instance := r.instance()
	a.Logs.Forget(instance.ID) // its log may have been tracked while the pod's spec was unknown
	if err := a.removeLogs(r, instance); err != nil {
		return nil, fmt.Errorf("remove the logs of container %s: %w", instance.Name, err)
	}
	if r.Dir.OwnsTerminationLog(instance) {
		if err := os.Remove(instance.TerminationLog); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	_, err := a.Runtime.RemoveContainer(ctx, &rt.RemoveContainerRequest{ContainerId: instance.ID})
	return nil, cri.IgnoreNotFound(err)
}

// removeLogs deletes the instance's log, or else the one that was kept before, so that kept logs do not pile up.
func (a *RemoveContainer) removeLogs(r Request, instance *cri.Container) error {
	if !r.KeepLog || instance.LogPath == "" {
		return logs.Remove(a.LogLinksDir, r.Pod.Namespace, r.Pod.Name, instance.Name, instance.ID, instance.LogPath)
	}
	return errors.Join(logs.RemoveEarlier(instance.LogPath, uint32(instance.RestartCount)), logs.RemoveDanglingLinks(a.LogLinksDir))
}
