package gates

import (
	"strings"
	"sync"

	"keelson/internal/version"
)

// A Set says which gates are on for one half: those that its configuration gives, over the defaults of the current
// release. The zero Set has the newest release's defaults.
type Set struct {
	// Given is the configuration's featureGates.
	Given   map[string]bool
	Current *version.Current
}

// On reports whether a gate is on now. The answer may change with the release, so do not keep it.
func (s Set) On(name string) bool {
	row := s.row(name)
	if on, given := s.given(name, row); given {
		return on
	}
	return row.byDefault
}

// TurnedOff reports whether the configuration turns a gate off, whatever its default.
func (s Set) TurnedOff(name string) bool {
	row := s.row(name)
	on, given := s.given(name, row)
	return given && !on && row.byDefault
}

// Changed returns a channel that is closed when the release next changes. Call it before On.
func (s Set) Changed() <-chan struct{} { return s.Current.Changed() }

func (s Set) given(name string, row stage) (on, given bool) {
	if on, given = s.Given[name]; !given {
		on, given = s.Given[map[string]string{"alpha": "AllAlpha", "beta": "AllBeta"}[row.name]]
	}
	return on, given
}

// A stage is a gate's maturity and default from one release on.
type stage struct {
	release, name string
	byDefault     bool
}

func (s Set) row(name string) (last stage) {
	for _, row := range stages()[name] {
		if row.release <= s.Current.Release().String() {
			last = row
		}
	}
	return last
}

var stages = sync.OnceValue(func() map[string][]stage {
	all := map[string][]stage{}
	for line := range strings.Lines(table) {
		if row := strings.Fields(line); len(row) >= 4 && row[0] != "#" {
			all[row[0]] = append(all[row[0]], stage{row[1], row[2], row[3] == "true"})
		}
	}
	return all
})
