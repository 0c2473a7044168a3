package policy

import (
	"cmp"
	"context"
	"log/slog"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
	"keelson/internal/networkpolicy"
	"keelson/internal/podspec"
	"keelson/network/pod/policy/compiler"
)

// podPageSize bounds the whole pods that are in memory at once.
const podPageSize = 500

// api is the API server, as far as policies need it.
type api struct {
	policies     kube.Source[*networkpolicy.List]
	pods         func(namespace string) kube.Source[*v1.PodList]
	namespaces   kube.Source[*v1.NamespaceList]
	offlineStore func(name string) kube.OfflineStore
}

func newAPI(client *kube.Client) api {
	// With a limit of its own, the pages of a large list do not hold up pods' statuses.
	client = client.WithLimit(50, 100)
	return api{
		policies: client.NetworkPolicies(), namespaces: client.Namespaces(), offlineStore: client.OfflineStore,
		pods: func(namespace string) kube.Source[*v1.PodList] { return client.Pods(namespace) },
	}
}

func trimMeta(meta *metav1.ObjectMeta) {
	*meta = metav1.ObjectMeta{Namespace: meta.Namespace, Name: meta.Name, ResourceVersion: meta.ResourceVersion, Labels: meta.Labels}
}

func (e *Enforcer) policyWatch() *watch {
	return newWatch(e, "networkpolicies", e.api.policies, kube.CacheOptions[*networkpolicy.Policy]{
		Trim: func(policy *networkpolicy.Policy) { trimMeta(&policy.ObjectMeta) },
		OnChange: func(before, after *networkpolicy.Policy) {
			object := cmp.Or(after, before)
			var policy *compiler.Policy
			if after != nil {
				if policy = compiler.NewPolicy(after); policy.Refusal != nil {
					slog.Warn("A network policy isolates its pods and allows nothing", "policy", after.Namespace+"/"+after.Name, "err", policy.Refusal)
				}
			}
			e.change(func() bool {
				e.compiler.SetPolicy(object.Namespace, object.Name, policy)
				return true
			})
		},
	})
}

func (e *Enforcer) namespaceWatch() *watch {
	w := newWatch(e, "namespaces", e.api.namespaces, kube.CacheOptions[*v1.Namespace]{
		Trim: func(namespace *v1.Namespace) { trimMeta(&namespace.ObjectMeta) },
		OnChange: func(before, after *v1.Namespace) {
			var labels compiler.Labels
			if after != nil {
				labels = compiler.NewLabels(after.Labels)
			}
			e.change(func() bool {
				e.compiler.SetNamespace(cmp.Or(after, before).Name, labels)
				return true
			})
		},
	})
	w.forget = e.compiler.ForgetNamespaces
	return w
}

func (e *Enforcer) podWatch() *watch {
	w := newWatch(e, "pods", trimmedPages{e.api.pods("")}, kube.CacheOptions[*v1.Pod]{
		// A pod that has ended keeps its address in its status, although another pod may have that by now.
		FieldSelector: "spec.nodeName!=" + e.node + ",spec.nodeName!=,spec.hostNetwork=false,status.phase!=Succeeded,status.phase!=Failed",
		Trim:          trimPod,
		OnChange: func(before, after *v1.Pod) {
			object := cmp.Or(after, before)
			var pod *compiler.Pod
			if after != nil && len(after.Status.PodIPs) > 0 {
				pod = compiler.NewPod(after, addressesOf(after))
			}
			e.change(func() bool { return e.compiler.SetRemotePod(object.Namespace, object.Name, pod) })
		},
	})
	w.forget = e.compiler.ForgetRemotePods
	return w
}

func addressesOf(pod *v1.Pod) (addresses []string) {
	for _, ip := range pod.Status.PodIPs {
		addresses = append(addresses, ip.IP)
	}
	return addresses
}

// trimPod leaves a pod's labels, named ports and addresses.
func trimPod(pod *v1.Pod) {
	var ports []v1.ContainerPort
	for _, wanted := range []podspec.Role{podspec.App, podspec.Sidecar} {
		for c, role := range podspec.Containers(pod) {
			if role == wanted {
				ports = append(ports, c.Ports...)
			}
		}
	}
	trimMeta(&pod.ObjectMeta)
	pod.Spec, pod.Status = v1.PodSpec{}, v1.PodStatus{PodIPs: pod.Status.PodIPs}
	if ports = slices.DeleteFunc(ports, func(port v1.ContainerPort) bool { return port.Name == "" }); len(ports) > 0 {
		pod.Spec.Containers = []v1.Container{{Ports: ports}}
	}
}

// trimmedPages trims each page of a list as it arrives. A cache sees the pods only when it has all pages.
type trimmedPages struct{ kube.Source[*v1.PodList] }

func (t trimmedPages) List(ctx context.Context, options metav1.ListOptions) (*v1.PodList, error) {
	options.Limit = min(options.Limit, podPageSize)
	page, err := t.Source.List(ctx, options)
	if err != nil {
		return nil, err
	}
	for i := range page.Items {
		trimPod(&page.Items[i])
	}
	return page, nil
}
