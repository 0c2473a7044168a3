// Package nfnl is a netlink client for the kernel's nf_tables. It commits transactions of
// any size, and streams dumps without holding them in memory. It needs no nft program.
// Conn.Request also serves the other netfilter subsystems, such as conntrack.
package nfnl

import (
	"encoding/binary"
	"iter"
	"strings"

	"golang.org/x/sys/unix"
)

// Attributes are a sequence of encoded netlink attributes, or the value of one.
type Attributes []byte

// Bytes appends an attribute.
func (a Attributes) Bytes(kind uint16, value []byte) Attributes {
	a = binary.NativeEndian.AppendUint16(a, uint16(unix.NLA_HDRLEN+len(value)))
	a = binary.NativeEndian.AppendUint16(a, kind)
	return append(append(a, value...), make([]byte, -len(value)&3)...)
}

// Text appends a string.
func (a Attributes) Text(kind uint16, value string) Attributes {
	return a.Bytes(kind, append([]byte(value), 0))
}

// Number appends a number in network byte order.
func (a Attributes) Number(kind uint16, value uint32) Attributes {
	return a.Bytes(kind, binary.BigEndian.AppendUint32(nil, value))
}

// Nested appends an attribute that contains others.
func (a Attributes) Nested(kind uint16, inner Attributes) Attributes {
	return a.Bytes(kind|unix.NLA_F_NESTED, inner)
}

// All yields each attribute's type and value.
func (a Attributes) All() iter.Seq2[uint16, Attributes] {
	return func(yield func(uint16, Attributes) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			size := int(binary.NativeEndian.Uint16(rest))
			if size < unix.NLA_HDRLEN || size > len(rest) ||
				!yield(binary.NativeEndian.Uint16(rest[2:])&^unix.NLA_F_NESTED, rest[unix.NLA_HDRLEN:size]) {
				return
			}
			rest = rest[min(len(rest), (size+3)&^3):]
		}
	}
}

// Find returns the value at a path of nested types, or nil.
func (a Attributes) Find(path ...uint16) Attributes {
	if len(path) == 0 {
		return a
	}
	for kind, value := range a.All() {
		if kind == path[0] {
			return value.Find(path[1:]...)
		}
	}
	return nil
}

// String reads a value as a string.
func (a Attributes) String() string { return strings.TrimSuffix(string(a), "\x00") }

// Uint reads a value as a number in network byte order.
func (a Attributes) Uint() (n uint64) {
	for _, b := range a {
		n = n<<8 | uint64(b)
	}
	return n
}
