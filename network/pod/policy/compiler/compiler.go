// Package compiler turns NetworkPolicies, pods and namespaces into the sets and chains that one node needs. It does no I/O.
//
// Only the policies that select one of the node's pods are compiled. The setters note what they affect, and Changes
// visits only that.
package compiler

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
)

// A Compiler holds the cluster's objects, and what the kernel has of them. It is not safe for concurrent use.
type Compiler struct {
	// policies and pods are by namespace, and then by name. No inner map is empty.
	policies   map[string]map[string]*Policy
	pods       map[string]map[podKey]*Pod
	namespaces map[string]Labels
	// local holds this node's pods by namespace and key.
	local map[string]map[string]*localPod
	// claims holds the pods that have each address. There are several while a pod's status is out of date.
	claims map[netip.Addr][]claim
	// podNeeds and namespaceNeeds count the pairs of a local pod and a policy that selects it which have that need.
	podNeeds, namespaceNeeds int

	kernel kernelState
}

type podKey struct {
	name  string
	local bool
}

type localPod struct {
	*Pod
	// policies are those that select it, by name.
	policies map[string]*Policy
}

type claim struct {
	pod *Pod
	// local is nil for another node's pod.
	local *localPod
}

// New returns a compiler that knows no objects, and takes the kernel to be empty.
func New() *Compiler {
	return &Compiler{
		policies: map[string]map[string]*Policy{}, pods: map[string]map[podKey]*Pod{}, namespaces: map[string]Labels{},
		local: map[string]map[string]*localPod{}, claims: map[netip.Addr][]claim{}, kernel: newKernelState(),
	}
}

// put sets an entry of an inner map, or with nil removes it.
func put[K comparable, V any](outer map[string]map[K]*V, namespace string, key K, value *V) {
	if value == nil {
		if delete(outer[namespace], key); len(outer[namespace]) == 0 {
			delete(outer, namespace)
		}
		return
	}
	if outer[namespace] == nil {
		outer[namespace] = map[K]*V{}
	}
	outer[namespace][key] = value
}

// HasPolicies reports whether the cluster has any.
func (c *Compiler) HasPolicies() bool { return len(c.policies) > 0 }

// Policies returns a namespace's policies, sorted by name.
func (c *Compiler) Policies(namespace string) []*Policy { return byName(c.policies[namespace]) }

func byName(policies map[string]*Policy) []*Policy {
	return slices.SortedFunc(maps.Values(policies), func(a, b *Policy) int { return cmp.Compare(a.Name, b.Name) })
}

// Needs returns what the policies that select this node's pods ask about. Pods that have no address yet count.
func (c *Compiler) Needs() Needs { return Needs{c.podNeeds > 0, c.namespaceNeeds > 0} }

// SetPolicy adds or replaces a policy, or with nil removes it.
func (c *Compiler) SetPolicy(namespace, name string, policy *Policy) {
	before := c.policies[namespace][name]
	put(c.policies, namespace, name, policy)
	delete(c.kernel.policyChains, before)
	for _, pod := range c.local[namespace] {
		if pod.policies[name] != nil {
			c.countNeeds(before, -1)
			delete(pod.policies, name)
			c.markLocal(pod.Pod)
		}
		if policy != nil && c.attach(pod, policy) {
			c.markLocal(pod.Pod)
		}
	}
}

// attach adds a policy to a pod's, if it selects the pod.
func (c *Compiler) attach(pod *localPod, policy *Policy) bool {
	if pod.Unknown || !policy.pods.matches(pod.Labels) {
		return false
	}
	pod.policies[policy.Name] = policy
	c.countNeeds(policy, 1)
	return true
}

func (c *Compiler) countNeeds(policy *Policy, delta int) {
	if policy.Needs.Pods {
		c.podNeeds += delta
	}
	if policy.Needs.Namespaces {
		c.namespaceNeeds += delta
	}
}

// SetNamespace sets a namespace's labels, or with nil forgets it.
func (c *Compiler) SetNamespace(name string, labels Labels) {
	if before, known := c.namespaces[name]; known == (labels != nil) && slices.Equal(before, labels) {
		return
	}
	if c.namespaces[name] = labels; labels == nil {
		delete(c.namespaces, name)
	}
	for _, pod := range c.pods[name] {
		c.markPeer(pod)
	}
}

// Namespace returns a namespace's labels, or nil if it is not known.
func (c *Compiler) Namespace(name string) Labels { return c.namespaces[name] }

// SetLocalPod adds or replaces one of this node's pods, or with nil removes it. It reports whether that changed anything.
func (c *Compiler) SetLocalPod(namespace, key string, pod *Pod) bool {
	if pod.equal(c.pods[namespace][podKey{key, true}]) {
		return false
	}
	if before := c.local[namespace][key]; before != nil {
		for _, policy := range before.policies {
			c.countNeeds(policy, -1)
		}
	}
	var local *localPod
	if pod != nil {
		local = &localPod{pod, map[string]*Policy{}}
		for _, policy := range c.policies[namespace] {
			c.attach(local, policy)
		}
	}
	put(c.local, namespace, key, local)
	c.setPod(namespace, podKey{key, true}, claim{pod, local})
	return true
}

// SetRemotePod does the same for another node's pod.
func (c *Compiler) SetRemotePod(namespace, name string, pod *Pod) bool {
	if pod.equal(c.pods[namespace][podKey{name, false}]) {
		return false
	}
	c.setPod(namespace, podKey{name, false}, claim{pod: pod})
	return true
}

func (c *Compiler) setPod(namespace string, key podKey, next claim) {
	before := c.pods[namespace][key]
	put(c.pods, namespace, key, next.pod)
	var kept []netip.Addr
	if next.pod != nil {
		kept = next.pod.Addresses
		for _, address := range kept {
			c.claims[address] = append(c.claims[address], next)
		}
		c.markClaims(next.pod, key.local)
	}
	if before == nil {
		return
	}
	c.markClaims(before, key.local)
	for _, address := range before.Addresses {
		if c.claims[address] = slices.DeleteFunc(c.claims[address], func(other claim) bool { return other.pod == before }); len(c.claims[address]) == 0 {
			delete(c.claims, address)
		}
		if !key.local && !slices.Contains(kept, address) {
			c.kernel.released[address] = true
		}
	}
}

// ForgetRemotePods removes all pods of other nodes, once they are not needed.
func (c *Compiler) ForgetRemotePods() {
	for namespace, pods := range c.pods {
		for key := range pods {
			if !key.local {
				c.setPod(namespace, key, claim{})
			}
		}
	}
	// A map keeps the memory of its largest size.
	claims := map[netip.Addr][]claim{}
	maps.Copy(claims, c.claims)
	c.claims = claims
	c.kernel.connected = map[netip.Addr]bool{} // these pods keep their addresses, and so their connections
}

// ForgetNamespaces removes all namespaces, once they are not needed.
func (c *Compiler) ForgetNamespaces() {
	for name := range c.namespaces {
		c.SetNamespace(name, nil)
	}
}

// owner returns the pod whose rights an address has. This node knows its own pods best. Otherwise nothing says which
// of several claims is the true one, so none has it.
func (c *Compiler) owner(address netip.Addr) (owner claim) {
	claims := c.claims[address]
	if len(claims) == 1 {
		return claims[0]
	}
	for _, candidate := range claims {
		if candidate.local != nil && owner.local != nil {
			return claim{}
		} else if candidate.local != nil {
			owner = candidate
		}
	}
	return owner
}
