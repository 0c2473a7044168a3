package table

import (
	"net/netip"

	"github.com/google/nftables/expr"

	"keelson/internal/nfnl"
	"keelson/network/pod/policy/compiler"
)

// encode adds a change to a transaction, in an order in which nothing is missing or still in use.
func encode(tx *nfnl.Transaction, change compiler.Change) {
	added, removed := nfnl.Elements{}, nfnl.Elements{}
	for _, set := range change.AddSets {
		for _, f := range families() {
			key := []nfnl.Field{f.field}
			if set.Kind == compiler.AddressesAndPorts {
				key = append(key, nfnl.PortField())
			}
			tx.AddSet(nfnl.Set{Name: f.prefix + set.Name, Key: key, Intervals: set.Kind == compiler.AddressRanges})
		}
		for _, r := range set.Ranges {
			name := prefixOf(r.First) + set.Name
			added.Add(nfnl.Element{Set: name, Key: string(r.First.AsSlice())})
			if end := r.Last.Next(); end.IsValid() {
				added.Add(nfnl.Element{Set: name, Key: string(end.AsSlice()), EndsInterval: true})
			}
		}
	}
	for _, chain := range change.AddChains {
		tx.AddChain(encodeChain(chain))
	}
	for _, element := range change.RemoveElements {
		encodeElement(removed, element)
	}
	for _, element := range change.AddElements {
		encodeElement(added, element)
	}
	tx.DeleteElements(removed)
	tx.AddElements(added)
	tx.DeleteChains(change.RemoveChains)
	for _, name := range change.RemoveSets {
		for _, f := range families() {
			tx.DeleteSet(f.prefix + name)
		}
	}
}

func encodeElement(to nfnl.Elements, e compiler.Element) {
	prefix, key := prefixOf(e.Address), string(e.Address.AsSlice())
	if e.Set == compiler.PodsSet {
		to.Add(nfnl.Element{Set: prefix + hairpinsSet, Key: key + key})
	} else if e.Port != 0 {
		key += string(append(portBytes(e.Port), 0, 0))
	}
	to.Add(nfnl.Element{Set: prefix + e.Set, Key: key, Chain: e.Chain, Jumps: true})
}

// addressOf returns the address with which the key of an element of this family begins.
func (f family) addressOf(e nfnl.Element) netip.Addr {
	address, _ := netip.AddrFromSlice([]byte(e.Key[:min(int(f.size), len(e.Key))]))
	return address
}

func encodeChain(chain compiler.Chain) nfnl.Chain {
	encoded := nfnl.Chain{Name: chain.Name}
	for _, r := range chain.Rules {
		var ports clause
		if r.Protocol != 0 {
			ports = meta(expr.MetaKeyL4PROTO, byte(r.Protocol))
		}
		if r.LastPort != 0 {
			ports = rule(ports, loadPort(first), clause{&expr.Range{Register: first, FromData: portBytes(r.FirstPort), ToData: portBytes(r.LastPort)}})
		}
		verdict := accept()
		if r.Jump != "" {
			verdict = jump(r.Jump)
		}
		if r.Peers == "" && r.Destinations == "" {
			encoded.Rules = append(encoded.Rules, rule(ports, verdict))
			continue
		}
		for _, f := range families() {
			match := rule(f.is(), ports)
			if _, peer := f.ends(chain.Direction); r.Peers != "" {
				match = rule(match, f.load(peer, first), f.in(r.Peers))
			}
			if r.Destinations != "" {
				match = rule(match, f.load(f.destination, first), loadPort(f.second()), f.in(r.Destinations))
			}
			encoded.Rules = append(encoded.Rules, rule(match, verdict))
		}
	}
	return encoded
}
