package conformance

import (
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"
)

func TestNodeSpecsShareANodeOnlyWithTheirKind(t *testing.T) {
	specs := []string{"a", "b [Slow]", "c [Feature:CriProxy] [Serial]", "d [Disruptive]", "e [Serial]", "f PidEviction [Serial]"}
	want := []track{{{{"parallel", specs[:2], 2}}}, {{{"pids1", specs[5:], 1}}}, {{{"criproxy1", specs[2:3], 1}}}, {{{"serial1", specs[3:5], 1}}}}
	if got := planNodes(specs, 8); !reflect.DeepEqual(got, want) {
		t.Errorf("plan = %v, want %v", got, want)
	}
}

func TestAPlanThatCouldFillTheDiskIsRefused(t *testing.T) {
	tracks := planNodes([]string{"a", "SystemNodeCriticalPod [Serial]"}, 8)
	if checkRoom(tracks, 8, 10*gibibyte) == nil || checkRoom(tracks, 8, 20*gibibyte) != nil || checkRoom(tracks[:1], 8, 10*gibibyte) != nil {
		t.Error("only the spec that fills 12 GiB must be refused, and only with less than that free")
	}
}

func TestALaneGoesOnWithWhatAFailureLeft(t *testing.T) {
	dir, l := t.TempDir(), lane{name: "serial1", specs: []string{"a", "b", "c"}}
	report := func(file, specs string) []string {
		t.Helper()
		if err := os.WriteFile(filepath.Join(dir, file), []byte(`[{"SpecReports": [`+specs+`]}]`), 0o644); err != nil {
			t.Fatal(err)
		}
		reports, err := readReports(dir, l)
		if err != nil {
			t.Fatal(err)
		}
		return unreached(l, reports)
	}
	report("serial11-1.json", `{"LeafNodeText": "c", "State": "passed"}`)
	if left := report("serial1-1.json", `{"LeafNodeText": "a", "State": "failed"}, {"LeafNodeText": "b", "State": "skipped"}`); !slices.Equal(left, l.specs[1:]) {
		t.Errorf("after a failure, %q are left", left)
	}
	if left := report("serial1-2.json", `{"LeafNodeText": "b", "State": "passed"}, {"LeafNodeText": "c", "State": "skipped", "Failure": {"Message": "no swap"}}`); len(left) > 0 {
		t.Errorf("at the end, %q are left", left)
	}
}
