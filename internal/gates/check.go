package gates

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Check judges the gates that the configuration of one half sets. It does not ask which release is in effect: a node
// that starts today also starts after its control plane is upgraded. inUse says which of the things that verdicts
// depend on are in use on this node. locate formats a field's name for a message, as by adding the file that set it.
func Check(half Half, given, inUse map[string]bool, locate func(field string) string) (warnings []string, _ error) {
	var errs []error
	var noted []string
	for _, name := range slices.Sorted(maps.Keys(table())) {
		g := table()[name]
		setBy := g.setBy(name, given)
		if setBy == "" || g.half != half && g.half != both || g.needs != "" && !inUse[g.needs] {
			continue
		}
		setting := fmt.Sprintf("%s=%t", locate("featureGates."+setBy), given[setBy])
		if setBy != name {
			setting += " sets " + name + ", which"
		}
		switch {
		case g.outcome == stops:
			errs = append(errs, fmt.Errorf("%s is not supported: %s", setting, g.effect))
		case g.outcome == warns:
			warnings = append(warnings, fmt.Sprintf("%s is not honoured: %s", setting, g.effect))
		case g.outcome == ignored && setBy == name:
			noted = append(noted, fmt.Sprintf("%s=%t", name, given[name]))
		}
	}
	if noted = append(noted, unknown(given)...); len(noted) > 0 {
		warnings = append(warnings, fmt.Sprintf("%s: these change nothing in Keelson: %s", locate("featureGates"), strings.Join(noted, ", ")))
	}
	return warnings, errors.Join(errs...)
}

// Misplaced warns of each gate of the proxy half that only the kubelet half's list moves from a default.
func Misplaced(kubeletList, proxyList map[string]bool) (warnings []string) {
	for _, name := range slices.Sorted(maps.Keys(kubeletList)) {
		g, on := table()[name], kubeletList[name]
		_, repeated := proxyList[name]
		if g.half == Proxy && !repeated && slices.ContainsFunc(g.stages, func(s stage) bool { return s.byDefault != on }) {
			warnings = append(warnings, fmt.Sprintf("featureGates.%s=%t is not honoured: it is a gate of the proxy half, so set it in the file of --proxy-config", name, on))
		}
	}
	return warnings
}

// setBy returns the key of featureGates that gives the gate the value of its verdict: its own name, or AllAlpha or
// AllBeta if that overrides its default in any release. It returns "" if there is none.
func (g gate) setBy(name string, given map[string]bool) string {
	judged := func(on bool) bool { return g.value == "" || on == (g.value == "on") }
	if on, named := given[name]; named {
		if judged(on) {
			return name
		}
		return ""
	}
	for _, s := range g.stages {
		if group, grouped := groups[s.name]; grouped {
			if on, set := given[group]; set && on != s.byDefault && judged(on) {
				return group
			}
		}
	}
	return ""
}

// unknown describes the given gates that no release has.
func unknown(given map[string]bool) (notes []string) {
	known := slices.AppendSeq(slices.AppendSeq(otherGates(), maps.Keys(table())), maps.Values(groups))
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if !slices.Contains(known, name) {
			notes = append(notes, strconv.Quote(name)+" (unknown)")
		}
	}
	return notes
}

// Parse adds the gates of one --feature-gates flag to a map.
func Parse(text string, into *map[string]bool) error {
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		name, value, _ := strings.Cut(item, "=")
		on, err := strconv.ParseBool(strings.TrimSpace(value))
		if err != nil {
			return fmt.Errorf("%q is not of the form gate=true or gate=false", item)
		}
		if *into == nil {
			*into = map[string]bool{}
		}
		(*into)[strings.TrimSpace(name)] = on
	}
	return nil
}
