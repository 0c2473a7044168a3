package agent

import (
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	"keelson/volumes"
)

type storageParts struct{}

// wireStorage follows wireDevices, whose plugins share its registry.
func (a *Agent) wireStorage() error {
	mounts := volumes.New(a.cfg.RootDir, a.objects, a.node.Current)
	mounts.OnWarning(func(pod *v1.Pod, reason, message string) {
		a.events.Event(podspec.Reference(pod, ""), v1.EventTypeWarning, reason, message)
	})
	a.volumes, a.pods.machine.Volumes = mounts, mounts
	return nil
}
