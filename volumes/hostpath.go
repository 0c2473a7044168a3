package volumes

import (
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
	var noun string
	switch pathType {
	case v1.HostPathDirectory, v1.HostPathDirectoryOrCreate:
		want, noun = fs.ModeDir, "directory"
	case v1.HostPathFile, v1.HostPathFileOrCreate:
		want, noun = 0, "file"
	case v1.HostPathSocket:
		want, noun = fs.ModeSocket, "socket file"
	case v1.HostPathCharDev:
		want, noun = fs.ModeDevice|fs.ModeCharDevice, "character device"
	case v1.HostPathBlockDev:
		want, noun = fs.ModeDevice, "block device"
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
		return fmt.Errorf("%s is not a %s: %w", path, noun, errors.Unwrap(err))
	case info.Mode().Type() != want:
		return fmt.Errorf("%s is not a %s", path, noun)
	}
	return nil
}
