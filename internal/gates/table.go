// Package gates owns the table of Kubernetes' feature gates. A Set says which are on, and Check judges those that a
// configuration sets.
package gates

import (
	_ "embed"
	"strings"
	"sync"

	"keelson/internal/version"
)

//go:embed gates.txt
var text string

// table holds the gates that concern a node, by name. The header of gates.txt describes its columns.
var table = sync.OnceValue(func() map[string]gate {
	all := map[string]gate{}
	for line := range strings.Lines(text) {
		if cells := strings.Split(line, "|"); line[0] != '#' && len(cells) == 4 {
			all[strings.TrimSpace(cells[0])] = gate{Half(strings.TrimSpace(cells[1])), parseStages(cells[2]), parseVerdict(cells[3])}
		}
	}
	return all
})

// otherGates returns the names of the gates that concern no node.
func otherGates() (names []string) {
	for line := range strings.Lines(text) {
		if !strings.ContainsAny(line, "#|") {
			names = append(names, strings.Fields(line)...)
		}
	}
	return names
}

// A Half is the kubelet half or the proxy half.
type Half string

// The values match the table's "half" column.
const (
	Kubelet Half = "kubelet"
	Proxy   Half = "proxy"
	both    Half = "both"
)

type gate struct {
	half   Half
	stages []stage // oldest first
	verdict
}

// A stage is a gate's maturity and default from one release on.
type stage struct {
	since     version.Release
	name      string
	byDefault bool
}

// A verdict says what Keelson does when a gate is set.
type verdict struct {
	// value is "on" or "off", or empty if the outcome is the same for both.
	value, outcome string
	// needs names what must be in use for the gate to matter, if anything must.
	needs  string
	effect string
}

// The outcomes of a verdict.
const (
	honoured = "honoured"
	ignored  = "ignored"
	warns    = "warns"
	stops    = "stops"
)

// groups are the gates that stand for all gates of a stage.
var groups = map[string]string{"alpha": "AllAlpha", "beta": "AllBeta"}

// stageIn returns the zero stage, which is off, for a release that is older than the gate.
func (g gate) stageIn(release version.Release) (last stage) {
	for _, s := range g.stages {
		if s.since <= release {
			last = s
		}
	}
	return last
}

// parseStages reads a list such as "1.34 alpha off, 1.35 beta on".
func parseStages(cell string) (stages []stage) {
	for item := range strings.SplitSeq(cell, ",") {
		words := strings.Fields(item)
		for release := version.Oldest; release <= version.Newest; release++ {
			if words[0] == release.String() {
				stages = append(stages, stage{release, words[1], words[2] == "on"})
			}
		}
	}
	return stages
}

// parseVerdict reads "[on|off] outcome[ with needs][: effect]".
func parseVerdict(cell string) (v verdict) {
	cell, v.effect, _ = strings.Cut(strings.TrimSpace(cell), ": ")
	v.outcome, v.needs, _ = strings.Cut(cell, " with ")
	if value, outcome, found := strings.Cut(v.outcome, " "); found {
		v.value, v.outcome = value, outcome
	}
	return v
}
