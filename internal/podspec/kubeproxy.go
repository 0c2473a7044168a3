package podspec

import (
	"path"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// IsKubeProxy reports whether a container's command is kube-proxy itself.
func IsKubeProxy(c v1.Container) bool {
	line := slices.Concat(c.Command, c.Args)
	return len(line) > 0 && path.Base(line[0]) == "kube-proxy"
}

// RunsKubeProxy reports whether a pod's status shows kube-proxy running on the node's network. Only kube-system
// counts, so that an ordinary user cannot turn the proxy half off.
func RunsKubeProxy(pod *v1.Pod) bool {
	return pod.Namespace == metav1.NamespaceSystem && pod.Spec.HostNetwork && slices.ContainsFunc(pod.Spec.Containers, func(c v1.Container) bool {
		return IsKubeProxy(c) && slices.ContainsFunc(pod.Status.ContainerStatuses, func(s v1.ContainerStatus) bool {
			return s.Name == c.Name && s.State.Running != nil
		})
	})
}
