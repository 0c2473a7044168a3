// Package sysctl sets the kernel parameters that the Service back ends need.
package sysctl

import (
	"os"
	"strings"
)

// Ensure sets a parameter, named by its path under /proc/sys, unless it already has the
// value. In an unprivileged container the file is read-only, and may have been set beforehand.
func Ensure(name, value string) error {
	path := "/proc/sys/" + name
	if current, err := os.ReadFile(path); err == nil && strings.TrimSpace(string(current)) == value {
		return nil
	}
	return os.WriteFile(path, []byte(value), 0)
}
