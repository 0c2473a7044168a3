package compiler

import "net/netip"

// A kernelState is what the Changes so far have put in the kernel, and what may be out of date in it.
type kernelState struct {
	// references counts the uses of each object.
	references map[string]int
	// podSets are by the namespace of their members, which is "" for those that span namespaces, and then by name.
	podSets map[string]map[string]*podSet
	// dispatch holds the chains of each local address.
	dispatch     map[netip.Addr][2]*object
	policyChains map[*Policy][2]*object

	staleLocal map[netip.Addr]bool
	stalePeers map[peerKey]bool
	// released holds the addresses that a remote pod has given up.
	released map[netip.Addr]bool
	// connected holds the addresses that have been in a set since they last changed hands. Their connections may outlast that.
	connected map[netip.Addr]bool
}

// A peerKey is an address that a pod in a namespace has, or had.
type peerKey struct {
	address   netip.Addr
	namespace string
}

type podSet struct {
	*object
	// members holds each address with its port, if the set has ports.
	members map[netip.Addr]uint16
}

func newKernelState() kernelState {
	return kernelState{
		references: map[string]int{}, podSets: map[string]map[string]*podSet{}, dispatch: map[netip.Addr][2]*object{}, policyChains: map[*Policy][2]*object{},
		staleLocal: map[netip.Addr]bool{}, stalePeers: map[peerKey]bool{}, released: map[netip.Addr]bool{}, connected: map[netip.Addr]bool{},
	}
}

func (c *Compiler) markLocal(pod *Pod) {
	for _, address := range pod.Addresses {
		c.kernel.staleLocal[address] = true
	}
}

func (c *Compiler) markPeer(pod *Pod) {
	if len(c.kernel.podSets) == 0 {
		return // a new set is filled from all pods
	}
	for _, address := range pod.Addresses {
		c.kernel.stalePeers[peerKey{address, pod.Namespace}] = true
	}
}

// markClaims also marks the other pods that claim this one's addresses, since the owner may have changed.
func (c *Compiler) markClaims(pod *Pod, local bool) {
	if local {
		c.markLocal(pod)
	}
	for _, address := range pod.Addresses {
		for _, other := range c.claims[address] {
			c.markPeer(other.pod)
		}
	}
}

// DiscardChanges frees what is known of the kernel. Call Reset before the next Changes.
func (c *Compiler) DiscardChanges() { c.kernel = newKernelState() }

// Reset takes the kernel to be empty, so that the next Change holds everything.
func (c *Compiler) Reset() {
	c.DiscardChanges()
	for _, pods := range c.local {
		for _, pod := range pods {
			c.markLocal(pod.Pod)
		}
	}
}

// Changes returns what has changed since the last call, and takes it to be in the kernel. If it does not get there, call Reset.
func (c *Compiler) Changes() (change Change) {
	k := &c.kernel
	for address := range k.released {
		if k.connected[address] && c.owner(address).local == nil {
			change.Released = append(change.Released, address)
		}
		delete(k.connected, address)
	}
	// All that is needed is acquired before anything is released, so that what stays in use is left alone.
	var unused []*object
	for address := range k.staleLocal {
		before, had := k.dispatch[address]
		pod := c.owner(address).local
		if pod == nil {
			delete(k.dispatch, address)
		} else {
			k.dispatch[address] = c.chainsOf(pod)
		}
		after, has := k.dispatch[address]
		if element := (Element{Set: PodsSet, Address: address}); has && !had {
			change.AddElements = append(change.AddElements, element)
		} else if had && !has {
			change.RemoveElements = append(change.RemoveElements, element)
		}
		for _, direction := range Directions() {
			if had && has && before[direction].name == after[direction].name {
				continue
			}
			if had {
				unused = append(unused, before[direction])
				change.RemoveElements = append(change.RemoveElements, Element{Set: direction.String(), Address: address, Chain: before[direction].name})
			}
			if has {
				c.acquire(after[direction], &change)
				change.AddElements = append(change.AddElements, Element{Set: direction.String(), Address: address, Chain: after[direction].name})
			}
		}
	}
	for _, o := range unused {
		c.release(o, &change)
	}
	for key := range k.stalePeers {
		wasPeer := false
		for _, namespace := range []string{key.namespace, ""} {
			for _, set := range k.podSets[namespace] {
				wasPeer = c.updateMember(set, key.address, &change) || wasPeer
			}
		}
		if wasPeer && c.owner(key.address).local == nil && !k.released[key.address] && len(c.claims[key.address]) > 1 {
			delete(k.connected, key.address)
			change.Released = append(change.Released, key.address)
		}
	}
	k.staleLocal, k.stalePeers, k.released = map[netip.Addr]bool{}, map[peerKey]bool{}, map[netip.Addr]bool{}
	return change
}

func (c *Compiler) chainsOf(pod *localPod) (chains [2]*object) {
	if pod.Unknown {
		return [2]*object{newChain("ingress-closed", Ingress, nil, nil), newChain("egress-closed", Egress, nil, nil)}
	}
	var applied [2][]*object
	for _, policy := range byName(pod.policies) {
		compiled, done := c.kernel.policyChains[policy]
		for _, direction := range Directions() {
			if !policy.isolates[direction] {
				continue
			} else if !done {
				compiled[direction] = policyChain(policy, direction)
			}
			applied[direction] = append(applied[direction], compiled[direction])
		}
		c.kernel.policyChains[policy] = compiled
	}
	return [2]*object{podChain(Ingress, applied[Ingress]), podChain(Egress, applied[Egress])}
}

// acquire adds an object, after those that it uses, unless the kernel has it.
func (c *Compiler) acquire(o *object, change *Change) {
	if c.kernel.references[o.name]++; c.kernel.references[o.name] > 1 {
		return
	}
	for _, used := range o.uses {
		c.acquire(used, change)
	}
	if o.chain != nil {
		change.AddChains = append(change.AddChains, *o.chain)
		return
	}
	if change.AddSets = append(change.AddSets, *o.set); o.membership == nil {
		return
	}
	set := &podSet{o, map[netip.Addr]uint16{}}
	put(c.kernel.podSets, o.membership.namespace, o.name, set)
	fill := func(pods map[podKey]*Pod) {
		for _, pod := range pods {
			if o.membership.pods.matches(pod.Labels) {
				for _, address := range pod.Addresses {
					c.updateMember(set, address, change)
				}
			}
		}
	}
	if o.membership.namespace != "" {
		fill(c.pods[o.membership.namespace])
		return
	}
	for namespace, pods := range c.pods {
		if o.membership.namespaces.matches(c.namespaces[namespace]) {
			fill(pods)
		}
	}
}

// release removes an object, and then those that only it uses, once nothing refers to it.
func (c *Compiler) release(o *object, change *Change) {
	if c.kernel.references[o.name]--; c.kernel.references[o.name] > 0 {
		return
	}
	delete(c.kernel.references, o.name)
	if o.chain != nil {
		change.RemoveChains = append(change.RemoveChains, o.name)
	} else {
		change.RemoveSets = append(change.RemoveSets, o.name)
	}
	if o.membership != nil {
		put(c.kernel.podSets, o.membership.namespace, o.name, nil)
	}
	for _, used := range o.uses {
		c.release(used, change)
	}
}

// updateMember brings one address of a set up to date, and reports whether the set had it.
func (c *Compiler) updateMember(set *podSet, address netip.Addr, change *Change) bool {
	m, owner := set.membership, c.owner(address)
	belongs, port := owner.pod != nil && !owner.pod.Unknown && (owner.local != nil || !m.localOnly), uint16(0)
	if belongs && m.port.name != "" {
		port = owner.pod.Port(m.port.name, m.port.protocol)
		belongs = port != 0
	} else if belongs {
		labels, known := c.namespaces[owner.pod.Namespace]
		belongs = m.selects(owner.pod, labels, known)
	}
	if belongs && owner.local == nil {
		c.kernel.connected[address] = true
	}
	before, had := set.members[address]
	if had == belongs && before == port {
		return had
	}
	if had {
		delete(set.members, address)
		change.RemoveElements = append(change.RemoveElements, Element{Set: set.name, Address: address, Port: before})
	}
	if belongs {
		set.members[address] = port
		change.AddElements = append(change.AddElements, Element{Set: set.name, Address: address, Port: port})
	}
	return had
}
