package conformance

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestFocusAndSkipNarrowTheSuite(t *testing.T) {
	wanted, err := selector("conformance", "Pods", "back-off")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]bool{
		"Pods run [Conformance]":          true,
		"Pods run [NodeConformance]":      true,
		"Pods run":                        false,
		"DNS resolves [Conformance]":      false,
		"Pods back-off [NodeConformance]": false,
	} {
		if got := wanted(name); got != want {
			t.Errorf("%q selected = %t, want %t", name, got, want)
		}
	}
}

func TestBadSelectionsAreRefused(t *testing.T) {
	for _, args := range [][3]string{{"nonesuch", "", ""}, {"quick", "(", ""}, {"pods", "", "["}} {
		if _, err := selector(args[0], args[1], args[2]); err == nil {
			t.Errorf("selector(%q) was accepted", args)
		}
	}
}

func TestNoConformanceSpecIsExcused(t *testing.T) {
	reasons, err := stockFailures()
	if err != nil {
		t.Fatal(err)
	}
	for name := range reasons {
		if isConformance(name) {
			t.Errorf("stock-failures.txt excuses %q", name)
		}
	}
}

func TestAConformanceSpecThatSkipsItselfHasFailed(t *testing.T) {
	report := specReport{LeafNodeText: "declined [Conformance]", State: "skipped"}
	report.Failure.Message = "needs three nodes"
	if results := resultsOf(lane{specs: []string{report.LeafNodeText}}, []specReport{report}); len(names(results, failed)) != 1 {
		t.Errorf("results = %+v, want one failure", results)
	}
}

func TestSerialSpecsNeverShareACluster(t *testing.T) {
	specs := []string{"a", "b", "c [Slow]", "d [Serial]"}
	shared := []lane{{"parallel", specs[:2], 2}, {"slow", specs[2:3], 1}}
	for clusters, want := range map[int][]track{
		1: {{shared, {{"serial", specs[3:], 1}}}},
		3: {{shared}, {{{"serial1", specs[3:], 1}}}},
	} {
		if got := plan(specs, 8, clusters); !reflect.DeepEqual(got, want) {
			t.Errorf("plan on %d clusters = %v, want %v", clusters, got, want)
		}
	}
}

func TestALaneFocusesOnItsSpecsAlone(t *testing.T) {
	flags := lane{specs: []string{"[sig-node] a (b)"}}.focusFlags()
	focus := regexp.MustCompile(strings.TrimPrefix(flags[0], "--focus="))
	if !focus.MatchString("Kubernetes e2e suite [sig-node] a (b)") || focus.MatchString("Kubernetes e2e suite [sig-node] a (b) again") {
		t.Errorf("focus is %s", focus)
	}
}

func TestASpecThatNeverRanHasFailed(t *testing.T) {
	declined := specReport{LeafNodeText: "declined", State: "skipped"}
	declined.Failure.Message = "needs three nodes"
	blocked := specReport{LeafNodeText: "blocked", State: "skipped"}
	blocked.Failure.Message = "Spec skipped because an earlier spec in an ordered container failed"
	results := resultsOf(lane{specs: []string{"good", "late", "declined", "unreached", "absent", "blocked"}}, []specReport{
		{LeafNodeText: "good", State: "passed"},
		{LeafNodeText: "late", State: "timedout"},
		declined,
		blocked,
		{LeafNodeText: "unreached", State: "skipped"},
	})
	if got, want := names(results, failed), []string{"late", "unreached", "absent", "blocked"}; !slices.Equal(got, want) {
		t.Errorf("failed = %q, want %q", got, want)
	}
	if summary := summarize(results); !regexp.MustCompile(`total +1 +4 +1\n$`).MatchString(summary) {
		t.Errorf("summary:\n%s", summary)
	}
	if failure(results) == nil || failure(results[2:3]) == nil || failure(results[:1]) != nil {
		t.Error("a run must pass only if a spec passed and none failed")
	}
}
