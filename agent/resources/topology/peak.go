package topology

import (
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// Peak returns the most that a pod's containers need of something at one time.
// An init container runs beside the sidecars before it, and nothing else.
func Peak[T int | uint64](pod *v1.Pod, need func(*v1.Container) T) T {
	var lasting, peak T
	for c, role := range podspec.Containers(pod) {
		switch role {
		case podspec.Init:
			peak = max(peak, lasting+need(c))
		case podspec.Sidecar, podspec.App:
			lasting += need(c)
		}
	}
	return max(peak, lasting)
}
