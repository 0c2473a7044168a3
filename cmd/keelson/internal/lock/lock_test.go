package lock

import (
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, os.ErrNotExist)
}

func TestOnlyOneAgentClaimsARootFolder(t *testing.T) {
	root, err := os.MkdirTemp("", "root") // short enough for a socket's path
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(root)) })
	must(t, os.Mkdir(filepath.Join(root, "pod-resources"), 0o700))
	kubelet, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(root, "pod-resources/kubelet.sock")})
	must(t, err)
	kubelet.SetUnlinkOnClose(false)

	synctest.Test(t, func(t *testing.T) {
		if _, err := RootDir(t.Context(), root); err == nil || !strings.Contains(err.Error(), "a kubelet") || exists(filepath.Join(root, "keelson.lock")) {
			t.Errorf("beside a kubelet: got %v, want a refusal and no file", err)
		}
		must(t, kubelet.Close())
		release, err := RootDir(t.Context(), root)
		must(t, err)
		if _, err := RootDir(t.Context(), root); !errors.Is(err, errLocked) {
			t.Errorf("beside a Keelson: got %v", err)
		}
		release()
		release, err = RootDir(t.Context(), root)
		must(t, err)
		release()
	})
}
