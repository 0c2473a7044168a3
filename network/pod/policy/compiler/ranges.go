package compiler

import (
	"net/netip"
	"slices"

	"keelson/internal/networkpolicy"
)

// A Range is the addresses of one family from First to Last, both included.
type Range struct{ First, Last netip.Addr }

func (r Range) contains(address netip.Addr) bool {
	return r.First.Compare(address) <= 0 && address.Compare(r.Last) <= 0
}

func parseRange(cidr string) (Range, error) {
	prefix, err := netip.ParsePrefix(cidr)
	if err != nil {
		return Range{}, err
	}
	bytes := prefix.Addr().AsSlice()
	for bit := prefix.Bits(); bit < len(bytes)*8; bit++ {
		bytes[bit/8] |= 0x80 >> (bit % 8)
	}
	last, _ := netip.AddrFromSlice(bytes)
	return Range{prefix.Masked().Addr(), last}, nil
}

// blockRanges returns what is left of a block without its exceptions.
func blockRanges(block *networkpolicy.IPBlock) (ranges []Range, _ error) {
	rest, err := parseRange(block.CIDR)
	if err != nil {
		return nil, err
	}
	holes := make([]Range, len(block.Except))
	for i, cidr := range block.Except {
		if holes[i], err = parseRange(cidr); err != nil {
			return nil, err
		}
	}
	for _, hole := range merge(holes) {
		if hole.Last.Less(rest.First) || rest.Last.Less(hole.First) {
			continue
		}
		if rest.First.Less(hole.First) {
			ranges = append(ranges, Range{rest.First, hole.First.Prev()})
		}
		if !hole.Last.Less(rest.Last) {
			return ranges, nil
		}
		rest.First = hole.Last.Next()
	}
	return append(ranges, rest), nil
}

// merge sorts ranges, and joins those that overlap or touch.
func merge(ranges []Range) (merged []Range) {
	slices.SortFunc(ranges, func(a, b Range) int { return a.First.Compare(b.First) })
	for _, r := range ranges {
		last := len(merged) - 1
		if last < 0 || merged[last].Last.Less(r.First) && merged[last].Last.Next() != r.First {
			merged = append(merged, r)
		} else if merged[last].Last.Less(r.Last) {
			merged[last].Last = r.Last
		}
	}
	return merged
}
