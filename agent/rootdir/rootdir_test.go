package rootdir

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"keelson/internal/safepath"
	"keelson/internal/selinux"
)

const isolated = "KEELSON_TEST_OWN_MOUNTS"

// TestMain runs the tests in a mount namespace of their own, in which every mount is private.
func TestMain(m *testing.M) {
	if os.Getenv(isolated) == "" && os.Geteuid() == 0 {
		child := exec.Command("/proc/self/exe", os.Args[1:]...)
		child.Env, child.Stdout, child.Stderr = append(os.Environ(), isolated+"=1"), os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if child.Start() == nil {
			_ = child.Wait()
			os.Exit(child.ProcessState.ExitCode())
		}
	}
	os.Exit(m.Run())
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func mountTmpfs(t *testing.T, dir string, propagation uintptr) string {
	t.Helper()
	must(t, os.MkdirAll(dir, 0o755), unix.Mount("tmpfs", dir, "tmpfs", 0, ""), unix.Mount("", dir, "", propagation, ""))
	return dir
}

// newDisk returns a new mount.
func newDisk(t *testing.T, propagation uintptr) string {
	if os.Getenv(isolated) == "" {
		t.Skip("needs root and a mount namespace")
	}
	disk := mountTmpfs(t, t.TempDir(), propagation)
	t.Cleanup(func() { must(t, safepath.Unmount(disk)) })
	return disk
}

// wantMounts checks the mounts at and beneath disk. A shared one has a star after its path.
func wantMounts(t *testing.T, disk, want string) {
	t.Helper()
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(disk))
	must(t, err)
	var got []string
	for _, m := range mounts {
		path := "disk" + strings.TrimPrefix(m.Mountpoint, disk)
		if strings.Contains(m.Optional, "shared:") {
			path += "*"
		}
		got = append(got, path)
	}
	if strings.Join(got, " ") != want {
		t.Errorf("the mounts are %q, want %q", got, want)
	}
}

func TestTheRootFolderEndsUpOnOneSharedMount(t *testing.T) {
	for name, row := range map[string]struct {
		propagation uintptr
		root, want  string
	}{
		"on a shared mount":  {unix.MS_SHARED, "kubelet", "disk*"},
		"on a private mount": {unix.MS_PRIVATE, "kubelet", "disk disk/kubelet*"},
		"a private mount":    {unix.MS_PRIVATE, ".", "disk*"},
		"behind a symlink":   {unix.MS_PRIVATE, "link", "disk disk/kubelet*"},
	} {
		t.Run(name, func(t *testing.T) {
			disk := newDisk(t, row.propagation)
			must(t, os.Mkdir(disk+"/kubelet", 0o750), os.Symlink("kubelet", disk+"/link"))
			for range 2 {
				must(t, Prepare(filepath.Join(disk, row.root), false))
				wantMounts(t, disk, row.want)
			}
		})
	}
}

func TestMountedVolumesStayInViewAndCanBeRemoved(t *testing.T) {
	disk, host := newDisk(t, unix.MS_PRIVATE), newDisk(t, unix.MS_SHARED)
	root := disk + "/kubelet"
	token := mountTmpfs(t, root+"/pods/a/token", unix.MS_PRIVATE) + "/file"
	must(t, os.WriteFile(token, nil, 0o600), os.Mkdir(root+"/pods/a/local", 0o755), unix.Mount(host, root+"/pods/a/local", "", unix.MS_BIND, ""))
	mountTmpfs(t, host+"/inner", unix.MS_SHARED)
	mountTmpfs(t, disk+"/kubelet-other", unix.MS_PRIVATE)

	must(t, Prepare(root, false))
	_, err := os.Stat(token)
	must(t, err, safepath.UnmountAndRemoveAll(t.Context(), root+"/pods/a"))
	wantMounts(t, disk, "disk disk/kubelet-other disk/kubelet*")
	wantMounts(t, host, "disk* disk/inner*")
}

func TestOnlyThePluginsFoldersAreLabelled(t *testing.T) {
	if selinux.Enabled() {
		t.Skip("needs a kernel that stores labels and gives none itself")
	}
	for _, hasSELinux := range []bool{false, true} {
		root := newDisk(t, unix.MS_SHARED)
		must(t, Prepare(root, hasSELinux))
		for name, forPlugins := range map[string]bool{".": false, "pods": false, "plugins": true, "plugins_registry": true} {
			label := make([]byte, 100)
			n, err := unix.Getxattr(filepath.Join(root, name), "security.selinux", label)
			if !errors.Is(err, unix.ENODATA) {
				must(t, err)
			}
			if got := string(label[:max(n, 0)]); (got == "system_u:object_r:container_file_t:s0") != (forPlugins && hasSELinux) {
				t.Errorf("with SELinux %t, %s has the label %q", hasSELinux, name, got)
			}
		}
	}
}
