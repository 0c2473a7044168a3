package agent

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
)

// A yieldingProxy leaves Services to kube-proxy while that runs on the node.
type yieldingProxy interface{ Yield(kubeProxyRuns bool) }

// noticeKubeProxy wraps the handler of changes to this node's pods, which is called in order.
func (a *Agent) noticeKubeProxy(next func(before, after *v1.Pod)) func(before, after *v1.Pod) {
	proxy, ok := a.proxy.(yieldingProxy)
	if !ok {
		return next
	}
	running := sets.New[types.UID]()
	return func(before, after *v1.Pod) {
		if before != nil {
			running.Delete(before.UID)
		}
		if after != nil && podspec.RunsKubeProxy(after) {
			running.Insert(after.UID)
		}
		proxy.Yield(len(running) > 0)
		next(before, after)
	}
}
