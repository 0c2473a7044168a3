package iptables

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"sort"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/service"
)

const (
	// leafSize is how many addresses a chain holds before it is split, if the budget allows.
	leafSize = 16
	// stride is how many bits one chain decides, so it has at most sixteen branches.
	stride = 4
	// maxDepth keeps the longest path within the sixteen chains that nf_tables allows.
	maxDepth = 8
)

// A key orders addresses by their bits: the IP, the protocol and then the port.
type key [16 + 1 + 2]byte

const protocolBit, portBit = 16 * 8, 17 * 8

func keyOf(address service.Address) (k key) {
	*(*[16]byte)(k[:]) = address.IP.As16()
	k[protocolBit/8] = byte(address.Protocol)
	binary.BigEndian.PutUint16(k[portBit/8:], address.Port)
	return k
}

func (k key) compare(other key) int { return bytes.Compare(k[:], other[:]) }

// commonBits returns how many leading bits two keys have in common.
func (k key) commonBits(other key) int {
	for i := range k {
		if differing := k[i] ^ other[i]; differing != 0 {
			return 8*i + bits.LeadingZeros8(differing)
		}
	}
	return 8 * len(k)
}

// A prefix stands for the keys that start with some bits. The rest of its key is zero.
type prefix struct {
	key
	bits int
}

func prefixOf(k key, length int) prefix {
	if at := length / 8; at < len(k) {
		k[at] &^= 0xff >> (length % 8)
		clear(k[at+1:])
	}
	return prefix{k, length}
}

// match returns the match for a prefix. It is too wide if the prefix ends within the protocol's
// bits. It uses only CIDRs and port ranges, because iptables-nft 1.8.7 cannot write other masks.
func (p prefix) match(family ipfamily.Family) (text string) {
	ip, length := netip.AddrFrom16([16]byte(p.key[:])), min(p.bits, protocolBit)
	if family == ipfamily.IPv4 {
		ip, length = ip.Unmap(), length-96
	}
	if !ip.IsUnspecified() || p.bits < protocolBit {
		text = fmt.Sprintf("-d %s/%d ", ip, length)
	}
	protocol, port := service.Protocol(p.key[protocolBit/8]), binary.BigEndian.Uint16(p.key[portBit/8:])
	if p.bits >= portBit {
		text += fmt.Sprintf("-p %s -m %[1]s --dport %d:%d ", protocol, port, port|0xffff>>(p.bits-portBit))
	}
	return text
}

// A tree is a set of chains that dispatch a packet to the rules of its destination. Its shape depends
// only on its keys and its budget, and a new key changes only the chains on the path to it.
type tree struct {
	root   string
	family ipfamily.Family
	rules  map[key][]string
	keys   []key        // sorted, as of the last call of stage
	dirty  map[key]bool // changed since then
	// budget is how many rules may jump to branches. layout has the parts of each chain as last
	// staged. A part is a jump to a branch or, for a full key, that key's rules.
	budget int
	layout map[prefix][]prefix
}

func (p prefix) isFullKey() bool { return p.bits == 8*len(p.key) }

func newTree(root string, family ipfamily.Family) *tree {
	return &tree{root: root, family: family, rules: map[key][]string{}, dirty: map[key]bool{}}
}

// put sets the rules of an address. With no rules, it removes the address.
func (t *tree) put(address service.Address, rules []string) {
	k := keyOf(address)
	if slices.Equal(t.rules[k], rules) {
		return
	}
	if t.dirty[k] = true; len(rules) > 0 {
		t.rules[k] = rules
	} else {
		delete(t.rules, k)
	}
}

func (t *tree) has(address service.Address) bool { return t.rules[keyOf(address)] != nil }

// stage passes the chains that have changed to write, and those that are gone to remove.
func (t *tree) stage(budget int, write func(chain string, rules []string), remove func(chain string)) {
	// Round the budget down to a power of two, so that it seldom changes.
	if budget = 1 << bits.Len(uint(budget)) >> 1; t.layout != nil && len(t.dirty) == 0 && budget == t.budget {
		return
	}
	t.keys = slices.DeleteFunc(t.keys, func(k key) bool { return t.dirty[k] })
	for k := range t.dirty {
		if t.rules[k] != nil {
			t.keys = append(t.keys, k)
		}
	}
	slices.SortFunc(t.keys, key.compare)
	layout := buildLayout(t.keys, budget)
	for at, parts := range layout {
		old, existed := t.layout[at]
		if !existed || !slices.Equal(old, parts) || slices.ContainsFunc(parts, func(p prefix) bool { return p.isFullKey() && t.dirty[p.key] }) {
			write(t.chain(at), t.render(parts))
		}
	}
	for at := range t.layout {
		if _, stays := layout[at]; !stays {
			remove(t.chain(at))
		}
	}
	t.budget, t.layout, t.dirty = budget, layout, map[key]bool{}
}

func (t *tree) chain(at prefix) string {
	if at.bits == 0 {
		return t.root
	}
	return branchPrefix + hash(fmt.Sprint(t.root, at.key, at.bits))
}

func (t *tree) render(parts []prefix) (rules []string) {
	for _, p := range parts {
		if p.isFullKey() {
			rules = append(rules, t.rules[p.key]...)
		} else {
			rules = append(rules, p.match(t.family)+"-j "+t.chain(p))
		}
	}
	return rules
}

// buildLayout returns the chains for sorted keys, with the smallest leaves that the budget allows.
func buildLayout(keys []key, budget int) map[prefix][]prefix {
	for size := leafSize; ; size *= 2 {
		layout := map[prefix][]prefix{}
		if addBranch(layout, prefix{}, keys, size, 0); len(layout)-1 <= budget {
			return layout
		}
	}
}

// addBranch adds to the layout the chain for the keys of one prefix, and those below it.
func addBranch(layout map[prefix][]prefix, at prefix, keys []key, size, depth int) {
	parts := []prefix{}
	if len(keys) <= size || depth == maxDepth {
		for _, k := range keys {
			parts = append(parts, prefix{k, 8 * len(k)})
		}
		layout[at] = parts
		return
	}
	// This chain decides the bits up to the next multiple of stride, by splitting its keys bit by bit.
	end := (keys[0].commonBits(keys[len(keys)-1])/stride + 1) * stride
	var split func(keys []key, length int)
	split = func(keys []key, length int) {
		common := keys[0].commonBits(keys[len(keys)-1])
		switch {
		case len(keys) == 1:
			parts = append(parts, prefix{keys[0], common})
		case len(keys) <= size || common >= end:
			below := prefixOf(keys[0], length)
			parts = append(parts, below)
			addBranch(layout, below, keys, size, depth+1)
		default:
			half := sort.Search(len(keys), func(i int) bool { return keys[0].commonBits(keys[i]) == common })
			split(keys[:half], common+1)
			split(keys[half:], common+1)
		}
	}
	split(keys, 0)
	layout[at] = parts
}
