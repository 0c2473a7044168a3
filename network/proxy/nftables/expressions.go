package nftables

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
	"keelson/network/proxy/service"
)

// first is the register at which keys and values start. Each holds four bytes.
const first = unix.NFT_REG32_00

// A clause is a part of a rule.
type clause = []expr.Any

func rule(clauses ...clause) nfnl.Rule { return slices.Concat(clauses...) }

// A family has the names, header offsets and sizes of one IP version.
type family struct {
	ipfamily.Family
	name                      string
	source, destination, size uint32 // offsets in the header, and an address's length
	field                     nfnl.Field
	loopback                  netip.Prefix
}

func familyOf(f ipfamily.Family) family {
	if f == ipfamily.IPv4 {
		return family{f, "v4", 12, 16, 4, nfnl.IPv4Field(), netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8)}
	}
	return family{f, "v6", 8, 24, 16, nfnl.IPv6Field(), netip.PrefixFrom(netip.IPv6Loopback(), 128)}
}

func families() []family { return []family{familyOf(ipfamily.IPv4), familyOf(ipfamily.IPv6)} }

// rule returns a rule that matches only this family. nft needs that match to print addresses.
func (f family) rule(clauses ...clause) nfnl.Rule {
	return rule(meta(expr.MetaKeyNFPROTO, first), compare(expr.CmpOpEq, f.AF()), rule(clauses...))
}

// second is the register after an address.
func (f family) second() uint32 { return first + f.size/4 }

func (f family) address(offset, register uint32) clause {
	return clause{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: f.size}}
}

func (f family) within(offset uint32, op expr.CmpOp, prefix netip.Prefix) clause {
	mask := net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())
	return rule(f.address(offset, first), bitwise(mask, make([]byte, f.size)), compare(op, prefix.Masked().Addr().AsSlice()...))
}

// fromPod tests, with CmpOpEq, that a packet is from a pod. It is nil if the settings give no way to detect that.
func (f family) fromPod(op expr.CmpOp, pods service.PodTraffic) clause {
	name := pods.InterfacePrefix
	if cidr, ok := pods.CIDR(f.Family); ok {
		return f.within(f.source, op, cidr)
	} else if pods.Interface != "" {
		name = pods.Interface + string(make([]byte, max(0, unix.IFNAMSIZ-len(pods.Interface))))
	} else if name == "" {
		return nil
	}
	return rule(meta(expr.MetaKeyIIFNAME, first), compare(op, []byte(name)...))
}

// dnat translates to the address and port in the first registers.
func (f family) dnat() clause {
	return clause{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f.AF()), RegAddrMin: first, RegProtoMin: f.second()}}
}

func (f family) dnatTo(backend service.Backend) clause {
	return rule(clause{
		&expr.Immediate{Register: first, Data: backend.IP.AsSlice()},
		&expr.Immediate{Register: f.second(), Data: binary.BigEndian.AppendUint16(nil, backend.Port)},
	}, f.dnat())
}

func meta(key expr.MetaKey, register uint32) clause {
	return clause{&expr.Meta{Key: key, Register: register}}
}

func compare(op expr.CmpOp, value ...byte) clause {
	return clause{&expr.Cmp{Op: op, Register: first, Data: value}}
}

func bitwise(mask, xor []byte) clause {
	return clause{&expr.Bitwise{SourceRegister: first, DestRegister: first, Len: uint32(len(mask)), Mask: mask, Xor: xor}}
}

func native(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func anyBit(bits uint32) clause {
	return rule(bitwise(native(bits), native(0)), compare(expr.CmpOpNeq, native(0)...))
}

func conntrackHas(key expr.CtKey, bits uint32) clause {
	return rule(clause{&expr.Ct{Key: key, Register: first}}, anyBit(bits))
}

func protocolIs(protocol service.Protocol) clause {
	return rule(meta(expr.MetaKeyL4PROTO, first), compare(expr.CmpOpEq, byte(protocol)))
}

func port(register uint32) clause {
	return clause{&expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}}
}

func random(n int, register uint32) clause {
	return clause{&expr.Numgen{Register: register, Modulus: uint32(n), Type: unix.NFT_NG_RANDOM}}
}

func fromNode(op expr.CmpOp) clause {
	return rule(clause{&expr.Fib{Register: first, FlagSADDR: true, ResultADDRTYPE: true}}, compare(op, native(unix.RTN_LOCAL)...))
}

func toNode() clause {
	return rule(clause{&expr.Fib{Register: first, FlagDADDR: true, ResultADDRTYPE: true}}, compare(expr.CmpOpEq, native(unix.RTN_LOCAL)...))
}

func in(set string) clause { return clause{&expr.Lookup{SourceRegister: first, SetName: set}} }

func lookUp(set string, register uint32) clause {
	return clause{&expr.Lookup{SourceRegister: first, SetName: set, DestRegister: register, IsDestRegSet: true}}
}

// changeMark sets the packet's mark to mark&mask^xor.
func changeMark(mask, xor uint32) clause {
	return rule(meta(expr.MetaKeyMARK, first), bitwise(native(mask), native(xor)),
		clause{&expr.Meta{Key: expr.MetaKeyMARK, Register: first, SourceRegister: true}})
}

func goTo(chain string) clause { return clause{&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain}} }

func drop() clause { return clause{&expr.Verdict{Kind: expr.VerdictDrop}} }

func accept() clause { return clause{&expr.Verdict{Kind: expr.VerdictAccept}} }

// portBytes and protocolBytes are fields of a key or a value.
func portBytes(port uint16) string { return string([]byte{byte(port >> 8), byte(port), 0, 0}) }

func protocolBytes(protocol service.Protocol) string { return string([]byte{byte(protocol), 0, 0, 0}) }

// ipBytes is empty for a port on the node, whose keys hold no address.
func ipBytes(ip netip.Addr) string {
	if ip.IsUnspecified() {
		return ""
	}
	return string(ip.AsSlice())
}
