package cpus

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Options are cpuManagerPolicyOptions.
type Options struct {
	FullPCPUsOnly, DistributeAcrossNUMA, AlignBySocket, DistributeAcrossCores, StrictReservation, AlignByUncoreCache bool
}

// ParseOptions reads cpuManagerPolicyOptions.
func ParseOptions(settings map[string]string) (Options, error) {
	const (
		fullCores   = "full-pcpus-only"
		acrossNUMA  = "distribute-cpus-across-numa"
		acrossCores = "distribute-cpus-across-cores"
		byCache     = "prefer-align-cpus-by-uncorecache"
	)
	var o Options
	known := map[string]*bool{
		fullCores: &o.FullPCPUsOnly, acrossNUMA: &o.DistributeAcrossNUMA, acrossCores: &o.DistributeAcrossCores, byCache: &o.AlignByUncoreCache,
		"align-by-socket": &o.AlignBySocket, "strict-cpu-reservation": &o.StrictReservation,
	}
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		if known[name] == nil {
			return o, fmt.Errorf("unknown option %q, want one of %s", name, strings.Join(slices.Sorted(maps.Keys(known)), ", "))
		}
		var err error
		if *known[name], err = strconv.ParseBool(settings[name]); err != nil {
			return o, fmt.Errorf("%s: got %q, want true or false", name, settings[name])
		}
	}
	for _, pair := range [][2]string{{fullCores, acrossCores}, {acrossNUMA, acrossCores}, {byCache, acrossCores}, {byCache, acrossNUMA}} {
		if *known[pair[0]] && *known[pair[1]] {
			return o, fmt.Errorf("%s and %s cannot both be true", pair[0], pair[1])
		}
	}
	return o, nil
}
