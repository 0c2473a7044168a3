package table

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/nfnl"
	"keelson/network/pod/policy/compiler"
)

// first is the register at which keys start. Each holds four bytes.
const first = unix.NFT_REG32_00

// A clause is a part of a rule.
type clause = []expr.Any

func rule(clauses ...clause) nfnl.Rule { return slices.Concat(clauses...) }

// A family has the prefix of its sets' names, and the header offsets and sizes of one IP version.
type family struct {
	prefix                    string
	number                    byte
	source, destination, size uint32
	field                     nfnl.Field
}

func families() []family {
	return []family{{"v4-", unix.NFPROTO_IPV4, 12, 16, 4, nfnl.IPv4Field()}, {"v6-", unix.NFPROTO_IPV6, 8, 24, 16, nfnl.IPv6Field()}}
}

func prefixOf(address netip.Addr) string {
	if address.Is4() {
		return "v4-"
	}
	return "v6-"
}

func (f family) is() clause { return meta(expr.MetaKeyNFPROTO, f.number) }

// second is the register after an address.
func (f family) second() uint32 { return first + f.size/4 }

func (f family) load(offset, register uint32) clause {
	return clause{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.size}}
}

// ends returns the offsets of the selected pod's address, and of its peer's.
func (f family) ends(direction compiler.Direction) (own, peer uint32) {
	if direction == compiler.Egress {
		return f.source, f.destination
	}
	return f.destination, f.source
}

// in looks up what has been loaded in this family's part of a set.
func (f family) in(set string) clause {
	return clause{&expr.Lookup{SourceRegister: first, SetName: f.prefix + set}}
}

func (f family) notIn(set string) clause {
	return clause{&expr.Lookup{SourceRegister: first, SetName: f.prefix + set, Invert: true}}
}

func (f family) verdictOf(set string) clause {
	return clause{&expr.Lookup{SourceRegister: first, SetName: f.prefix + set, DestRegister: unix.NFT_REG_VERDICT, IsDestRegSet: true}}
}

func equals(value ...byte) clause { return clause{&expr.Cmp{Register: first, Data: value}} }

func meta(key expr.MetaKey, value ...byte) clause {
	return rule(clause{&expr.Meta{Key: key, Register: first}}, equals(value...))
}

// onBridge takes the key of the name of the link by which a packet came, or leaves.
func onBridge(key expr.MetaKey) clause {
	return meta(key, append([]byte(Bridge), make([]byte, unix.IFNAMSIZ-len(Bridge))...)...)
}

func header(base expr.PayloadBase, offset, size, register uint32) clause {
	return clause{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: size}}
}

func loadPort(register uint32) clause { return header(expr.PayloadBaseTransportHeader, 2, 2, register) }

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

// established also matches related packets, such as ICMP errors.
func established() clause {
	return clause{
		&expr.Ct{Key: expr.CtKeySTATE, Register: first},
		&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: 4, Mask: native(expr.CtStateBitESTABLISHED | expr.CtStateBitRELATED), Xor: native(0)},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: native(0)},
	}
}

func isReply() clause {
	return rule(clause{&expr.Ct{Key: expr.CtKeyDIRECTION, Register: first}}, equals(1))
}

func fromNode(op expr.CmpOp) clause {
	return clause{&expr.Fib{Register: first, FlagSADDR: true, ResultADDRTYPE: true}, &expr.Cmp{Op: op, Register: first, Data: native(unix.RTN_LOCAL)}}
}

func toNode() clause {
	return rule(clause{&expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true}}, equals(native(unix.RTN_LOCAL)...))
}

func accept() clause { return clause{&expr.Verdict{Kind: expr.VerdictAccept}} }

func jump(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictJump, Chain: chain}} }

func goTo(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }
