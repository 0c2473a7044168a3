// Package repo finds Keelson's checkout, so that no test depends on how deep its own folder lies.
package repo

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
)

// Root returns the root of the checkout that holds the working folder.
func Root() (string, error) {
	dir, err := os.Getwd()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "test/harness/repo")); err == nil {
			return dir, nil
		}
	}
	return "", cmp.Or(err, errors.New("the lab must be started from inside Keelson's checkout"))
}

// Path returns the absolute path of a name that is relative to Root.
func Path(name string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	return filepath.Join(root, name), nil
}

// ReadFile reads a file whose name is relative to Root.
func ReadFile(name string) ([]byte, error) {
	path, err := Path(name)
	if err != nil {
		return nil, err
	}
	return os.ReadFile(path)
}
