// Package rootdir prepares the kubelet's root folder for the plugins that mount parts of it.
package rootdir

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"keelson/internal/safepath"
	"keelson/internal/selinux"
)

// Prepare puts the root folder on a shared mount, without which what a CSI driver mounts in its own container does not
// reach the node. It makes the folders that plugins expect. With hasSELinux, it lets confined plugins put sockets there.
func Prepare(root string, hasSELinux bool) error {
	sockets := []string{"plugins", "plugins_registry"}
	for _, name := range append(sockets, "pods") {
		if err := os.MkdirAll(filepath.Join(root, name), 0o750); err != nil {
			return fmt.Errorf("--root-dir: %w", err)
		}
	}
	if err := makeShared(root); err != nil {
		return fmt.Errorf("--root-dir: put %s on a shared mount: %w", root, err)
	}
	if !hasSELinux {
		return nil
	}
	for _, name := range sockets {
		selinux.ShareWithPlugins(filepath.Join(root, name))
	}
	return nil
}

func makeShared(root string) error {
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return err
	}
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, root, 0, unix.STATX_MNT_ID, &stat); err != nil {
		return os.NewSyscallError("statx", err)
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	// In a chroot, the table may lack the mount.
	i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool { return uint64(m.ID) == stat.Mnt_id })
	if i >= 0 && strings.Contains(mounts[i].Optional, "shared:") {
		return nil
	}
	slog.Info("Making the root folder a shared mount", "folder", root)
	if stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0 {
		if err := bindOnItself(root, submounts(mounts, int(stat.Mnt_id), root)); err != nil {
			return err
		}
	}
	return os.NewSyscallError("mount --make-rshared", unix.Mount("", root, "", unix.MS_SHARED|unix.MS_REC, ""))
}

// submounts returns the paths, relative to root, of a mount's children beneath root. It leaves out a child that another
// mount covers: that may be a peer of one of the host's, which would be unmounted with it.
func submounts(mounts []*mountinfo.Info, parent int, root string) (paths []string) {
	for _, m := range mounts {
		covers := func(top *mountinfo.Info) bool { return top.Parent == m.ID && top.Mountpoint == m.Mountpoint }
		if path, beneath := strings.CutPrefix(m.Mountpoint, root+"/"); beneath && m.Parent == parent && !slices.ContainsFunc(mounts, covers) {
			paths = append(paths, path)
		}
	}
	return paths
}

// bindOnItself makes root a mount point. The bind is recursive, so the volumes of running pods stay in view. Their
// originals are then unmounted: hidden beneath the bind, they would keep the pods' folders from being removed.
func bindOnItself(root string, originals []string) error {
	hidden, err := safepath.OpenRoot(root)
	if err != nil {
		return err
	}
	defer func() { _ = hidden.Close() }()
	if err := unix.Mount(root, root, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return os.NewSyscallError("mount --rbind", err)
	}
	for _, path := range originals {
		err = errors.Join(err, safepath.Unmount(safepath.ProcPath(hidden)+"/"+path))
	}
	if err != nil {
		slog.Warn("Some mounts stay hidden beneath the root folder until the next boot", "folder", root, "err", err)
	}
	return nil
}
