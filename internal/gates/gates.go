// Package gates owns the table of Kubernetes' feature gates, and checks the gates that a configuration sets against it.
package gates

import (
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

//go:embed gates.txt
var table string

// release selects the table's rows. A gate's row of a later release follows, and replaces, its row of this one.
const release = "1.34"

// A Half is the kubelet half or the proxy half.
type Half string

// The values match the table's "half" column.
const (
	Kubelet Half = "kubelet"
	Proxy   Half = "proxy"
)

// A gate is one row of gates.txt, whose header describes the columns.
type gate struct {
	stage                        string
	byDefault                    bool
	half, support, needs, effect string
}

// gatesOfRelease parses the table, and returns the release's gates by name.
func gatesOfRelease() map[string]gate {
	all := map[string]gate{}
	for line := range strings.Lines(table) {
		if row := append(strings.Fields(line), make([]string, 7)...); row[0] != "#" && (row[1] == release || row[4] != "") {
			all[row[0]] = gate{row[2], row[3] == "true", row[4], row[5], row[6], strings.TrimSpace(strings.Join(row[7:], " "))}
		}
	}
	return all
}

// Check checks the gates in set. A gate whose non-default value Keelson does not implement for this half gives an error
// or a warning, as the table says. inUse says which of the settings that gates depend on are in use on this node.
// locate formats a field's name for a message, for example by adding the file that set it.
func Check(half Half, set, inUse map[string]bool, locate func(field string) string) (warnings []string, _ error) {
	if len(set) == 0 {
		return nil, nil
	}
	all := gatesOfRelease()
	groups := map[string]string{"alpha": "AllAlpha", "beta": "AllBeta"}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(all)) {
		g, setBy, implied := all[name], name, ""
		if _, named := set[name]; !named {
			setBy, implied = groups[g.stage], " sets "+name+", which"
		}
		on, given := set[setBy]
		if !given || setBy == "" || on == g.byDefault || g.half != string(half) && g.half != "both" || g.needs != "-" && !inUse[g.needs] {
			continue
		}
		setting := fmt.Sprintf("%s=%t%s", locate("featureGates."+setBy), on, implied)
		switch g.support {
		case "stops":
			errs = append(errs, fmt.Errorf("%s is not supported: %s", setting, g.effect))
		case "warns":
			warnings = append(warnings, fmt.Sprintf("%s is not honoured: %s", setting, g.effect))
		}
	}
	var unknown []string
	for _, name := range slices.Sorted(maps.Keys(set)) {
		if _, ok := all[name]; !ok && name != groups["alpha"] && name != groups["beta"] {
			unknown = append(unknown, strconv.Quote(name))
		}
	}
	if len(unknown) > 0 {
		warnings = append(warnings, fmt.Sprintf("%s: ignored, since Kubernetes %s has no such gate: %s", locate("featureGates"), release, strings.Join(unknown, ", ")))
	}
	return warnings, errors.Join(errs...)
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
