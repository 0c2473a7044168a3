package kernelfile

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestALongFileIsReadWholeAndAMissingOneIsEmpty(t *testing.T) {
	dir, long := t.TempDir(), strings.Repeat("12345\n", 5000)
	if err := os.WriteFile(filepath.Join(dir, "procs"), []byte(long), 0o644); err != nil {
		t.Fatal(err)
	}
	var r Reader
	defer r.Close()
	if err := r.Enter(dir); err != nil || string(r.Text("procs")) != long || len(r.Text("absent")) != 0 {
		t.Errorf("wrong text, or %v", err)
	}
	if r.Enter(dir+"/absent") == nil || len(r.Text("procs")) != 0 {
		t.Error("a folder that is missing was read as the one before")
	}
	if err := r.EnterBelow(filepath.Dir(dir), filepath.Base(dir)); err != nil || string(r.Text("procs")) != long {
		t.Errorf("wrong text from below a base, or %v", err)
	}
	if err := r.EnterBelow(dir, "absent"); err != nil || len(r.Text("procs")) != 0 {
		t.Errorf("a folder that is missing was read as its base, or %v", err)
	}
}

func TestNumber(t *testing.T) {
	for text, want := range map[string]uint64{"": 0, "max\n": 0, "-1\n": 0, "  12 kB": 12, "99999999999999999999999": math.MaxUint64} {
		if got := Number([]byte(text)); got != want {
			t.Errorf("%q gives %d, want %d", text, got, want)
		}
	}
}
