// Package conformance runs upstream's unmodified e2e and node suites in the lab: it owns which specs run, where, and the report.
package conformance

import (
	"embed"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

//go:embed suites stock-failures.txt
var files embed.FS

// A filter picks specs by name.
type filter struct{ include, exclude []*regexp.Regexp }

func (f filter) matches(name string) bool {
	hit := func(pattern *regexp.Regexp) bool { return pattern.MatchString(name) }
	return slices.ContainsFunc(f.include, hit) && !slices.ContainsFunc(f.exclude, hit)
}

// entries returns the lines of text that are neither blank nor comments.
func entries(text string) []string {
	return slices.DeleteFunc(strings.Split(strings.ReplaceAll(text, "\r\n", "\n"), "\n"), func(line string) bool {
		return strings.TrimSpace(line) == "" || strings.HasPrefix(line, "#")
	})
}

func parseFilter(lines []string) (filter, error) {
	var f filter
	for _, line := range lines {
		expression, negated := strings.CutPrefix(line, "!")
		pattern, err := regexp.Compile(expression)
		if err != nil {
			return f, err
		}
		if negated {
			f.exclude = append(f.exclude, pattern)
		} else {
			f.include = append(f.include, pattern)
		}
	}
	return f, nil
}

// selector returns the test for being in suite, matching focus and not matching skip.
func selector(suite, focus, skip string) (func(string) bool, error) {
	text := []byte(".")
	if suite != "all" {
		var err error
		if text, err = files.ReadFile("suites/" + suite + ".txt"); err != nil {
			return nil, fmt.Errorf("suite %q: want conformance, pods, network, netpol, storage, devices, quick, all or node", suite)
		}
	}
	asked := []string{"(?:)" + focus}
	if skip != "" {
		asked = append(asked, "!"+skip)
	}
	inSuite, suiteErr := parseFilter(entries(string(text)))
	wanted, err := parseFilter(asked)
	return func(name string) bool { return inSuite.matches(name) && wanted.matches(name) }, errors.Join(suiteErr, err)
}

// stockFailures maps each spec that stock cannot pass in the lab to the reason.
func stockFailures() (map[string]string, error) {
	text, err := files.ReadFile("stock-failures.txt")
	if err != nil {
		return nil, err
	}
	reasons := map[string]string{}
	for pair := range slices.Chunk(entries(string(text)), 2) {
		if len(pair) != 2 || !strings.HasPrefix(pair[1], " ") {
			return nil, fmt.Errorf("stock-failures.txt: %q has no reason on the next line", pair[0])
		}
		reasons[pair[0]] = strings.TrimSpace(pair[1])
	}
	return reasons, nil
}

// parseList returns the names in the output of "e2e.test -list-tests", sorted and without repeats.
func parseList(output string) []string {
	var names []string
	for _, match := range regexp.MustCompile(`(?m)^ +.*?\.go:\d+: (.*)$`).FindAllStringSubmatch(output, -1) {
		names = append(names, match[1])
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// A lane is one run of ginkgo.
type lane struct {
	name  string
	specs []string
	procs int
}

// A track is the work of one cluster: stages in order, and the lanes of a stage side by side.
type track [][]lane

// zonesLane runs on a cluster of its own, with two nodes in each of three zones.
const zonesLane = "zones"

// runsAlone includes the spec that times the deletion of a namespace: beside the other specs, on
// a small machine, it waits in the controller's queue behind all of theirs.
func runsAlone(spec string) bool {
	return regexp.MustCompile(`\[Serial\]|\[Disruptive\]|OrderedNamespaceDeletion`).MatchString(spec)
}

func needsZones(spec string) bool {
	return regexp.MustCompile(`Traffic Distribution|Topology Hints|HealthCheckNodePort correctly when`).MatchString(spec)
}

func isConformance(spec string) bool { return strings.Contains(spec, "[Conformance]") }

func needsMockDriver(spec string) bool {
	return strings.Contains(spec, "CSI Mock") || strings.Contains(spec, "MutableCSINodeAllocatableCount")
}

func needsNetworkPolicy(spec string) bool { return strings.Contains(spec, "[Feature:NetworkPolicy]") }

func needsDRADriver(spec string) bool { return strings.Contains(spec, "[DRA]") }

// plan spreads specs over the given number of clusters, and one more for those that need zones. Serial
// specs need a cluster to themselves. Slow specs only wait, so they have a lane of their own and start at once.
func plan(specs []string, jobs, clusters int) []track {
	var fast, slow, serial, zoned []string
	for _, spec := range specs {
		switch {
		case clusters > 1 && needsZones(spec):
			zoned = append(zoned, spec)
		case runsAlone(spec):
			serial = append(serial, spec)
		case strings.Contains(spec, "[Slow]"):
			slow = append(slow, spec)
		default:
			fast = append(fast, spec)
		}
	}
	var tracks []track
	shared := slices.DeleteFunc([]lane{{"parallel", fast, min(jobs, len(fast))}, {"slow", slow, min(jobs, len(slow))}},
		func(l lane) bool { return l.procs == 0 })
	if len(shared) > 0 {
		tracks = []track{{shared}}
	}
	const worthACluster = 8 // serial specs
	shards := min(clusters-len(tracks), (len(serial)+worthACluster-1)/worthACluster)
	if shards == 0 && len(serial) > 0 {
		tracks[0] = append(tracks[0], []lane{{"serial", serial, 1}})
	}
	for _, l := range deal("serial", serial, shards) {
		tracks = append(tracks, track{{l}})
	}
	if len(zoned) > 0 {
		tracks = append(tracks, track{{{zonesLane, zoned, min(jobs, len(zoned))}}})
	}
	return tracks
}

// deal divides specs among serial lanes, in turn, since neighbours take about as long as each other.
func deal(name string, specs []string, count int) []lane {
	var lanes []lane
	for shard := range count {
		l := lane{name: fmt.Sprint(name, shard+1), procs: 1}
		for i := shard; i < len(specs); i += count {
			l.specs = append(l.specs, specs[i])
		}
		lanes = append(lanes, l)
	}
	return lanes
}

// focusFlags selects exactly the lane's specs, in arguments that stay below the kernel's size limit.
func (l lane) focusFlags() []string {
	var flags []string
	for chunk := range slices.Chunk(l.specs, 200) {
		var quoted []string
		for _, spec := range chunk {
			quoted = append(quoted, regexp.QuoteMeta(spec))
		}
		flags = append(flags, "--focus=^(?:Kubernetes e2e suite|E2eNode Suite) (?:"+strings.Join(quoted, "|")+")$")
	}
	return flags
}
