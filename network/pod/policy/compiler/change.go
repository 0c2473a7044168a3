package compiler

import "net/netip"

// A Change takes the kernel from one state to the next. It must be made all at once. Sets and chains are named for
// their definitions, so one is never edited, and no Change both adds and removes it.
type Change struct {
	AddSets []Set
	// A chain comes after those that it jumps to.
	AddChains                   []Chain
	AddElements, RemoveElements []Element
	// The elements of these sets go with them.
	RemoveSets, RemoveChains []string
	// Released are addresses of other nodes' pods that were peers, and no longer belong to those pods.
	Released []netip.Addr
}

// PodsSet holds the addresses of this node's pods. For each Direction there is also a map of that name, from each such
// address to a chain. A new connection is allowed if that chain accepts it.
const PodsSet = "pods"

// A SetKind says what a set's elements are.
type SetKind int

// The kinds.
const (
	Addresses SetKind = iota
	// AddressesAndPorts holds destinations.
	AddressesAndPorts
	// AddressRanges has its Ranges, and no Elements.
	AddressRanges
)

// A Set holds both IP families.
type Set struct {
	Name   string
	Kind   SetKind
	Ranges []Range
}

// An Element belongs to a set or a map.
type Element struct {
	Set     string
	Address netip.Addr
	// Port is zero except in a set of AddressesAndPorts, and Chain is empty except in a map.
	Port  uint16
	Chain string
}

// A Chain is a list of rules. What none of them accepts returns to the chain that jumped to it.
type Chain struct {
	Name string
	// Direction says which of a packet's addresses is the peer's.
	Direction Direction
	Rules     []Rule
}

// A Rule accepts a packet that matches all its fields, or jumps to a chain. A zero field matches any packet.
type Rule struct {
	// Peers names a set of Addresses or AddressRanges.
	Peers               string
	Protocol            Protocol
	FirstPort, LastPort uint16
	// Destinations names a set of AddressesAndPorts.
	Destinations string
	Jump         string
}
