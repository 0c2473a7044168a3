package gates

import "keelson/internal/version"

// A Set says which gates are on for one half: those that its configuration gives, over the defaults of the current
// release. The zero Set has the newest release's defaults.
//
// Stock refuses to change a gate that its release has locked. A Set does not, since the release changes under a node
// that runs.
type Set struct {
	// Given is the configuration's featureGates.
	Given   map[string]bool
	Current *version.Current
}

// On reports whether a gate is on now. The answer may change with the release, so do not keep it.
func (s Set) On(name string) bool {
	on, _ := s.lookUp(name)
	return on
}

// TurnedOff reports whether the configuration turns a gate off: by its name, whatever its default, or through AllBeta.
// It is for what Keelson does in every release unless it is told not to.
func (s Set) TurnedOff(name string) bool {
	on, chosen := s.lookUp(name)
	return chosen && !on
}

// Changed returns a channel that is closed when the release next changes. Call it before On.
func (s Set) Changed() <-chan struct{} { return s.Current.Changed() }

// lookUp returns a gate's value, and whether that is the operator's choice. A group that repeats a default is none.
func (s Set) lookUp(name string) (on, chosen bool) {
	if on, named := s.Given[name]; named {
		return on, true
	}
	now := table()[name].stageIn(s.Current.Release())
	if group, grouped := groups[now.name]; grouped {
		if on, set := s.Given[group]; set {
			return on, on != now.byDefault
		}
	}
	return now.byDefault, false
}
