package agent

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
)

// noticeKubeProxy wraps the handler of changes to this node's pods, which is called in order.
func (a *Agent) noticeKubeProxy(next func(before, after *v1.Pod)) func(before, after *v1.Pod) {
	if a.proxy == nil {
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
		a.proxy.Yield(len(running) > 0)
		next(before, after)
	}
}
