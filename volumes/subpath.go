package volumes

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/expand"
	"keelson/internal/safepath"
	"keelson/volumes/internal/disk"
)

func (l layout) subPath(uid types.UID, volume, container string, index int) (string, error) {
	return l.pod(uid, subPathsDir, volume, container, strconv.Itoa(index)), checkName("container name", container)
}

// subPathOf returns the part of its volume that a mount asks for, or "" for all of it.
func subPathOf(mount *v1.VolumeMount, env map[string]string) (path string, err error) {
	if path = mount.SubPath; mount.SubPathExpr != "" {
		if path, err = expandSubPath(mount.SubPathExpr, env); err != nil {
			return "", err
		}
	}
	switch {
	case filepath.IsAbs(path):
		return "", fmt.Errorf("%q must not be an absolute path", path)
	case hasBackstep(path):
		return "", fmt.Errorf("%q must not contain '..'", path)
	}
	return path, nil
}

// expandSubPath expands a subPathExpr. It rejects an empty variable, which would expose more of
// the volume than intended.
func expandSubPath(expression string, env map[string]string) (string, error) {
	missing := sets.New[string]()
	path, fits := expand.Text(expression, func(name string) (string, bool) {
		if env[name] == "" {
			missing.Insert(name)
		}
		return env[name], true
	}, unix.PathMax)
	switch {
	case missing.Len() > 0:
		return "", fmt.Errorf("missing value for %s", strings.Join(sets.List(missing), ", "))
	case !fits:
		return "", fmt.Errorf("subPathExpr expands to more than %d bytes", unix.PathMax)
	}
	return path, nil
}

// bindSubPath bind-mounts a subPath at target, which the pod cannot reach. It mounts the file
// descriptor that it checked, so swapping in a symlink meanwhile has no effect.
func bindSubPath(volume *mountedVolume, subPath, target string) error {
	source, err := openSubPath(volume, subPath)
	if err != nil {
		return err
	}
	defer discard(source)
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if bound, err := os.Stat(target); err == nil && os.SameFile(info, bound) {
		return nil
	}
	// The file that an earlier container instance mounted has been replaced, perhaps by one of another type.
	if isMountPoint(target) {
		if err := disk.RemoveCovered(target); err != nil {
			return err
		}
	}
	return rebind(safepath.ProcPath(source), target)
}

// rebind bind-mounts source at target, replacing the mount of an earlier container instance.
func rebind(source string, target string) error {
	info, err := os.Stat(source)
	if err == nil {
		err = disk.RemoveMountPoint(target)
	}
	if err == nil && info.IsDir() {
		err = os.MkdirAll(target, disk.Private)
	} else if err == nil {
		err = disk.Touch(target)
	}
	if err != nil {
		return err
	}
	return disk.Bind(source, target)
}

// openSubPath opens a subPath with O_PATH. It creates missing elements as directories with the volume's own mode.
func openSubPath(volume *mountedVolume, subPath string) (*os.File, error) {
	root, err := safepath.OpenRoot(volume.Path)
	if err != nil {
		return nil, err
	}
	defer discard(root)
	source, err := safepath.Open(root, subPath)
	if errors.Is(err, safepath.ErrEscapes) && volume.OnHost {
		subPath = resolveHostLinks(volume.Path, subPath)
		source, err = safepath.Open(root, subPath)
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return source, err
	}
	info, err := root.Stat()
	if err != nil {
		return nil, err
	}
	if err := safepath.MkdirAll(volume.Path, subPath, info.Mode()); err != nil {
		return nil, err
	}
	return safepath.Open(root, subPath)
}

// resolveHostLinks resolves the host's absolute symlinks in a subPath, such as var/run in a
// hostPath of /. The result is not trusted: safepath.Open checks it again.
func resolveHostLinks(root, path string) string {
	realRoot, rootErr := filepath.EvalSymlinks(root)
	realPath, pathErr := filepath.EvalSymlinks(filepath.Join(root, path))
	relative, err := filepath.Rel(realRoot, realPath)
	if errors.Join(rootErr, pathErr, err) != nil || !filepath.IsLocal(relative) {
		return path
	}
	return relative
}
