// Package disk owns the operations on directories and mounts that several kinds of volume share.
package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"keelson/internal/safepath"
)

// Private is the mode of directories that no container sees.
const Private fs.FileMode = 0o750

// List returns the entries of a directory, which need not exist.
func List(dir string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return entries, err
}

// Touch makes an empty file, and the directories above it, unless something is there.
func Touch(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), Private); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o640)
	if errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return file.Close()
}

// Remove removes a file or an empty directory, which need not exist.
func Remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Symlink creates a symlink at path, and the directories above it, unless something is there.
func Symlink(target, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), Private); err != nil {
		return err
	}
	if err := os.Symlink(target, path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Bind mounts source at target, which must exist.
func Bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind mount at %s: %w", target, err)
	}
	return nil
}

// BindFile mounts a file or device at target, unless something is mounted there.
func BindFile(source, target string) error {
	if mounted, err := safepath.IsMountPoint(target); err != nil || mounted {
		return err
	}
	if err := Touch(target); err != nil {
		return err
	}
	return Bind(source, target)
}
