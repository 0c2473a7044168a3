// Package proc reads fields of the files in /proc.
package proc

import (
	"cmp"
	"os"
	"strconv"
	"strings"
)

// Field returns the first value of a name in a file of "name: value" lines, or "".
func Field(file, name string) (string, error) {
	text, err := os.ReadFile(file)
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value), nil
		}
	}
	return "", err
}

// MiB returns a field that is in kB.
func MiB(file, name string) (float64, error) {
	field, readErr := Field(file, name)
	kib, err := strconv.ParseFloat(strings.TrimSuffix(field, " kB"), 64)
	return kib / 1024, cmp.Or(readErr, err)
}
