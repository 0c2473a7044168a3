package node

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestKernelTunablesAreSetOrUnderProtectionChecked(t *testing.T) {
	tuned := map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	}
	untuned := map[string]string{
		"vm/overcommit_memory": "0", "vm/panic_on_oom": "1", "kernel/panic": "-100", "kernel/panic_on_oops": "0",
		"kernel/keys/root_maxkeys": "200", "kernel/keys/root_maxbytes": "20000",
	}
	lacking := func(all map[string]string) map[string]string {
		rest := maps.Clone(all)
		delete(rest, "vm/overcommit_memory")
		return rest
	}
	for _, test := range []struct {
		name          string
		protect       bool
		before, after map[string]string
		faults        []string
	}{
		{"all are set", false, untuned, tuned, nil},
		{"a missing one stops no other", false, lacking(untuned), lacking(tuned), nil},
		{"protected and right", true, tuned, tuned, nil},
		{"protected and wrong", true, untuned, untuned, []string{"protectKernelDefaults: vm.overcommit_memory is 0, want 1", "kernel.panic is -100, want 10"}},
		{"protected and missing", true, lacking(tuned), lacking(tuned), []string{"vm/overcommit_memory: no such file"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			dir := t.TempDir()
			for name, value := range test.before {
				file := filepath.Join(dir, name)
				if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
					t.Fatal(err)
				}
				if err := os.WriteFile(file, []byte(value+"\n"), 0o600); err != nil {
					t.Fatal(err)
				}
			}
			err := TuneKernel(dir, test.protect)
			if (err != nil) != (test.faults != nil) {
				t.Errorf("got %v, want %q", err, test.faults)
			}
			for _, want := range test.faults {
				if !strings.Contains(errorText(err), want) {
					t.Errorf("got %v, want %q in it", err, want)
				}
			}
			for name := range tuned {
				// A file that is absent reads as empty, and must stay so.
				text, _ := os.ReadFile(filepath.Join(dir, name))
				if got := strings.TrimSpace(string(text)); got != test.after[name] {
					t.Errorf("%s: got %q, want %q", name, got, test.after[name])
				}
			}
		})
	}
}
