package logs

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestKeptLogsGiveTheNextAttemptAndAreRemovedByIt(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "pod", "app")
	path := filepath.Join(dir, "10.log")
	if next, err := NextAttempt(path); next != 0 || err != nil {
		t.Fatalf("with no folder: %d, %v", next, err)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	kept := []string{"10.log.20300101-000000", "4294967295.log", "notes.log"}
	for _, name := range append([]string{"2.log", "9.log.20300101-000000.gz"}, kept...) {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	if next, err := NextAttempt(path); next != 11 || err != nil {
		t.Errorf("the next attempt is %d, %v; want 11", next, err)
	}
	if err := RemoveEarlier(path, 10); err != nil {
		t.Fatal(err)
	}
	if left, _ := filepath.Glob(dir + "/*"); !slices.EqualFunc(left, kept, func(path, name string) bool { return filepath.Base(path) == name }) {
		t.Errorf("%q are left, want %q", left, kept)
	}
}
