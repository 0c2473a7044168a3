package inotify

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestOnlyKeysThatAreStillWantedAreReportedOnce(t *testing.T) {
	w := Watcher[string]{MaxWatches: 1}
	dir, reported := t.TempDir(), make(chan string, 10)
	if _, err := w.Watch(dir, unix.IN_CREATE, "early"); err == nil {
		t.Error("a watch was added before Open")
	}
	if err := w.Open(func(key string) { reported <- key }); err != nil {
		t.Fatal(err)
	}
	cancel, _ := w.Watch(dir, unix.IN_CREATE, "cancelled")
	_, _ = w.Watch(dir, unix.IN_CREATE, "wanted")
	_, _ = w.Watch(dir, unix.IN_CREATE, "wanted")
	cancel()
	if _, err := w.Watch(t.TempDir(), unix.IN_CREATE, "extra"); err == nil {
		t.Error("a watch was added beyond MaxWatches")
	}
	for _, name := range []string{"a", "b"} {
		if err := os.WriteFile(filepath.Join(dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	first := <-reported
	w.Close()
	if first != "wanted" || len(reported) > 0 {
		t.Errorf("reported %q and %d more", first, len(reported))
	}
	if _, err := w.Watch(dir, unix.IN_CREATE, "late"); err == nil {
		t.Error("a watch was added after Close")
	}
}
