package policy

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"keelson/network/pod/policy/compiler"
)

// A Subject is a pod, with all that decides about its connections.
type Subject struct {
	*compiler.Pod
	Name, Node  string
	HostNetwork bool
	// NamespaceLabels is nil if they could not be read, and NamespaceErr then says why.
	NamespaceLabels compiler.Labels
	NamespaceErr    error
	// Policies are all those of its namespace.
	Policies []*compiler.Policy
}

// Lookup describes a pod on any node. It asks the API server only for what this node does not watch.
func (e *Enforcer) Lookup(ctx context.Context, namespace, name string) (Subject, error) {
	e.mu.Lock()
	s := Subject{Name: name, Node: e.node, Policies: e.compiler.Policies(namespace), NamespaceLabels: e.compiler.Namespace(namespace)}
	var newest *localPod
	for _, p := range e.pods {
		if p.Namespace == namespace && p.name == name && (newest == nil || p.seen.After(newest.seen)) {
			newest, s.Pod = p, p.Pod
		}
	}
	synced, problem := e.policies.synced, e.policies.problem()
	e.mu.Unlock()
	if !synced {
		return s, problem
	}

	// A node may list these, and may not get them.
	named := func(name string) metav1.ListOptions {
		return metav1.ListOptions{FieldSelector: fields.OneTermEqualSelector("metadata.name", name).String()}
	}
	if s.Pod == nil {
		list, err := e.api.pods(namespace).List(ctx, named(name))
		if err != nil {
			return s, fmt.Errorf("read pod %s/%s: %w", namespace, name, err)
		} else if len(list.Items) == 0 {
			return s, fmt.Errorf("there is no pod %s/%s", namespace, name)
		}
		pod := &list.Items[0]
		s.Pod, s.Node, s.HostNetwork = compiler.NewPod(pod, addressesOf(pod)), pod.Spec.NodeName, pod.Spec.HostNetwork
	}
	if s.NamespaceLabels == nil {
		list, err := e.api.namespaces.List(ctx, named(namespace))
		if err != nil {
			s.NamespaceErr = fmt.Errorf("read namespace %s: %w", namespace, err)
		} else if len(list.Items) > 0 {
			s.NamespaceLabels = compiler.NewLabels(list.Items[0].Labels)
		}
	}
	return s, nil
}
