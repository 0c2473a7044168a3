package agent

import (
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/agent/diagnose"
	"keelson/agent/pod/actions"
	"keelson/internal/kube"
	"keelson/internal/podspec"
)

// A Proxy is the proxy half, as far as the kubelet half knows it. Beside it, they share only credentials and the list of failing writes.
type Proxy interface {
	// Synced is closed after the first sync, which gates the node's first Ready.
	Synced() <-chan struct{}
	// Yield leaves Services to kube-proxy while that runs on the node.
	Yield(kubeProxyRuns bool)
	// SetPodsInNodeCIDRs says whether the built-in network gives pods their addresses.
	SetPodsInNodeCIDRs(bool)
	// UseOfflineStores says where to keep Services for --offline-restart, and which pods run on the node.
	UseOfflineStores(open func(name string) kube.OfflineStore, pods func() []*v1.Pod)
	// MayHookSockets reports whether pods need SocketHook to opt out of the eBPF mode's hook.
	MayHookSockets() bool
	actions.SocketHook
	actions.Endpoints
	diagnose.Proxy
}

// socketHook returns nil on a node whose proxy mode has none.
func (b *builder) socketHook() actions.SocketHook {
	if b.proxy == nil || !b.proxy.MayHookSockets() {
		return nil
	}
	return b.proxy
}

func (b *builder) setPodsInNodeCIDRs(known bool) {
	if b.proxy != nil {
		b.proxy.SetPodsInNodeCIDRs(known)
	}
}

// detectKubeProxy wraps the handler of changes to this node's pods, which is called in order.
func (b *builder) detectKubeProxy(next func(before, after *v1.Pod)) func(before, after *v1.Pod) {
	if b.proxy == nil {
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
		b.proxy.Yield(len(running) > 0)
		next(before, after)
	}
}
