// Package disk owns the operations on directories and mounts that several kinds of volume share.
package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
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
