package nfnl

import (
	"encoding/binary"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// A Table identifies an nftables table. Family is one of the NFPROTO constants.
type Table struct {
	Family uint8
	Name   string
}

// A Rule is a list of expressions.
type Rule = []expr.Any

// A Chain is a list of rules. With a Type it is a base chain, and accepts by default.
type Chain struct {
	Name     string
	Type     string
	Hook     uint32
	Priority int32
	Rules    []Rule
}

// A Set is a set or, with Value or Verdicts, a map.
type Set struct {
	Name       string
	Key, Value []Field
	Verdicts   bool
	// Dynamic sets are filled by rules, with elements that expire.
	Dynamic bool
	// In a set of Intervals, each element begins a range of keys, unless it ends one.
	Intervals bool
}

// An Element belongs to a set. Key and Value are bytes, each field padded to four.
type Element struct {
	Set, Key, Value string
	// Chain is the target of a verdict map's element, which is a goto unless Jumps is set.
	Chain   string
	Jumps   bool
	Comment string
	// EndsInterval marks the first key after a range.
	EndsInterval bool
}

// A Field is one part of a key or a value. Only its size matters to the kernel.
// The rest lets nft print the table in a form that it can load again.
type Field struct {
	datatype, size uint32
	// expression and its arguments, numbered as nft does, are for "typeof".
	expression uint32
	arguments  []uint32
}

// From nft's enum expr_types.
const (
	payloadExpression = 7
	metaExpression    = 9
	concatExpression  = 13
	numgenExpression  = 23
)

// IPv4Field is an IPv4 address.
func IPv4Field() Field { return Field{7, 4, payloadExpression, []uint32{12, 12}} }

// IPv6Field is an IPv6 address.
func IPv6Field() Field { return Field{8, 16, payloadExpression, []uint32{13, 9}} }

// ProtocolField is a transport protocol.
func ProtocolField() Field { return Field{12, 4, metaExpression, []uint32{unix.NFT_META_L4PROTO}} }

// PortField is a port.
func PortField() Field { return Field{13, 4, payloadExpression, []uint32{11, 2}} }

// IndexField is a random number below n, in host byte order. An nft that is too
// old for "typeof" shows it as a mark.
func IndexField(n int) Field {
	return Field{19, 4, numgenExpression, []uint32{unix.NFT_NG_RANDOM, uint32(n), 0}}
}

func concatenate(fields []Field) (datatype, size uint32) {
	for _, field := range fields {
		datatype, size = datatype<<6|field.datatype, size+field.size
	}
	return datatype, size
}

// userData returns the "typeof" description of a map, which nft cannot derive from its data types.
func (s Set) userData() []byte {
	const keyTypeof, valueTypeof = 3, 4
	if s.Value == nil {
		return nil
	}
	return appendUserData(appendUserData(nil, keyTypeof, typeof(s.Key)), valueTypeof, typeof(s.Value))
}

func typeof(fields []Field) []byte {
	number := func(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }
	expression := func(kind uint32, data []byte) []byte {
		return appendUserData(appendUserData(nil, 0, number(kind)), 1, data)
	}
	var parts []byte
	for i, field := range fields {
		var arguments []byte
		for j, argument := range field.arguments {
			arguments = appendUserData(arguments, j, number(argument))
		}
		if len(fields) == 1 {
			return expression(field.expression, arguments)
		}
		parts = appendUserData(parts, i, expression(field.expression, arguments))
	}
	return expression(concatExpression, parts)
}

// appendUserData appends one item of user data, in libnftnl's format.
func appendUserData(to []byte, kind int, value []byte) []byte {
	return append(append(to, byte(kind), byte(len(value))), value...)
}
