package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"

	v1 "k8s.io/api/core/v1"
)

func (*Volumes) setUpHostPath(_ context.Context, r request) (*mountedVolume, error) {
	return hostPathVolume(r.volume.Name, r.volume.HostPath)
}

func (*Volumes) setUpHostPathPV(_ context.Context, r request, b binding) (*mountedVolume, error) {
	if r.asDevice || len(mountOptions(b.pv)) > 0 {
		return nil, errors.New("hostPath volumes support neither block mode nor mount options")
	}
	r.state.setPlugin(hostPathPlugin, false)
	return hostPathVolume(b.pv.Name, b.pv.Spec.HostPath)
}

func hostPathVolume(name string, source *v1.HostPathVolumeSource) (*mountedVolume, error) {
	if source.Path == "" || hasBackstep(source.Path) {
		return nil, fmt.Errorf("invalid hostPath %q: it must not be empty or contain '..'", source.Path)
	}
	if source.Type != nil && *source.Type != v1.HostPathUnset {
		if err := checkHostPath(source.Path, *source.Type); err != nil {
			return nil, fmt.Errorf("hostPath type check failed: %w", err)
		}
	}
	return &mountedVolume{Name: name, Path: source.Path, OnHost: true}, nil
}

func checkHostPath(path string, pathType v1.HostPathType) error {
	var want fs.FileMode
	switch pathType {
	case v1.HostPathDirectory, v1.HostPathDirectoryOrCreate:
		want = fs.ModeDir
	case v1.HostPathFile, v1.HostPathFileOrCreate:
	case v1.HostPathSocket:
		want = fs.ModeSocket
	case v1.HostPathCharDev:
		want = fs.ModeDevice | fs.ModeCharDevice
	case v1.HostPathBlockDev:
		want = fs.ModeDevice
	default:
		return fmt.Errorf("%q is not a type of hostPath", pathType)
	}
	info, err := os.Stat(path)
	missing := errors.Is(err, fs.ErrNotExist)
	switch {
	case missing && pathType == v1.HostPathDirectoryOrCreate:
		return os.MkdirAll(path, 0o755)
	case missing && pathType == v1.HostPathFileOrCreate:
		file, err := os.OpenFile(path, os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		return file.Close()
	case err != nil:
		return fmt.Errorf("%s is not a %s: %w", path, typeName(want), errors.Unwrap(err))
	case info.Mode().Type() != want:
		return fmt.Errorf("%s is not a %s, it's a %s", path, typeName(want), typeName(info.Mode().Type()))
	}
	return nil
}

func typeName(fileType fs.FileMode) string {
	return cmp.Or(map[fs.FileMode]string{
		0: "file", fs.ModeDir: "directory", fs.ModeSocket: "socket file", fs.ModeNamedPipe: "named pipe",
		fs.ModeDevice: "block device", fs.ModeDevice | fs.ModeCharDevice: "character device",
	}[fileType], "file of an unknown type")
}
