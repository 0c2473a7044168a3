package safepath

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNothingIsRemovedThroughAMount(t *testing.T) {
	// The thread is never unlocked, so it ends with the test, and its mounts with it.
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		t.Skip("needs root, for a mount namespace:", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		t.Fatal(err)
	}
	data := t.TempDir()
	kept := filepath.Join(data, "kept")
	if err := os.WriteFile(kept, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for source, create := range map[string]func(string) error{
		data: func(path string) error { return os.Mkdir(path, 0o700) },
		kept: func(path string) error { return os.WriteFile(path, nil, 0o600) },
	} {
		pod := filepath.Join(t.TempDir(), "pod")
		target := filepath.Join(pod, "volume")
		if err := errors.Join(os.Mkdir(pod, 0o700), create(target), unix.Mount(source, target, "", unix.MS_BIND, "")); err != nil {
			t.Fatal(err)
		}
		if err := RemoveAll(t.Context(), pod); !errors.Is(err, ErrMounted) {
			t.Errorf("with %s mounted, RemoveAll returned %v", source, err)
		}
		if err := UnmountAndRemoveAll(t.Context(), pod); err != nil {
			t.Error(err)
		}
		if _, err := os.Lstat(pod); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the folder is left: %v", err)
		}
		if _, err := os.Lstat(kept); err != nil {
			t.Fatalf("the data behind the mount is lost: %v", err)
		}
	}
}
