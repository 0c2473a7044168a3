package textfile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestReadTakesOnlyRegularFilesWithinTheLimit(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := errors.Join(
		os.WriteFile("marked", []byte("\ufeffhello"), 0o600), os.Symlink("marked", "link"),
		os.WriteFile("large", []byte("123456789"), 0o600), syscall.Mkfifo("pipe", 0o600), os.Mkdir("folder", 0o700),
	); err != nil {
		t.Fatal(err)
	}
	if got, err := Read("link", 8); err != nil || string(got) != "hello" {
		t.Errorf("got %q, %v", got, err)
	}
	for _, name := range []string{"large", "pipe", "folder", filepath.Join("folder", "absent")} {
		if _, err := Read(name, 8); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v, want an error that names it", name, err)
		}
	}
}
