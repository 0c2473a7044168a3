package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestABadCommandLineFailsWithItsCause(t *testing.T) {
	malformed := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(malformed, []byte("kind: [\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, test := range []struct{ program, arg, want string }{
		{"keelson", "--frobnicate", "unknown flag: --frobnicate"},
		{"keelson", "--config=" + malformed, malformed + ": yaml: line 1"},
		{"kubelet", "services", `unknown command or argument "services"`},
	} {
		if err := dispatch(t.Context(), test.program, []string{test.arg}); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s %s: got %v, want %q", test.program, test.arg, err, test.want)
		}
	}
}
