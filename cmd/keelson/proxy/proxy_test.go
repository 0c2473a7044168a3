package proxy

import (
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"testing"

	"k8s.io/klog/v2"

	"keelson/cmd/keelson/internal/process"
)

func TestLibrariesLogInTheChosenFormat(t *testing.T) {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	if err != nil {
		t.Fatal(err)
	}
	stderr := os.Stderr
	t.Cleanup(func() {
		os.Stderr = stderr
		process.SetLogger("text", 0)
		_ = log.Close()
	})
	os.Stderr = log
	process.SetLogger("text", 0) // as main does
	// An unknown mode ends the command after it has set the logger, and before it changes anything.
	if Main(t.Context(), []string{"--logging-format=json", "--proxy-mode=unknown"}, io.Discard) == nil {
		t.Fatal("an unknown mode was accepted")
	}
	klog.InfoS("from a library")
	if line, err := os.ReadFile(log.Name()); err != nil || !json.Valid(line) {
		t.Errorf("got %v and %q, want a line of JSON", err, line)
	}
}
