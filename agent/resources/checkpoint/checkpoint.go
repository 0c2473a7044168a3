// Package checkpoint owns the files in which the node remembers what it has
// given to which container. They are in stock's format, so either agent can take over.
package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"log/slog"
	"os"
	"slices"
	"strings"

	"k8s.io/utils/dump"

	"keelson/internal/atomicfile"
)

// Sum returns stock's checksum of a value. That is taken over a dump with the Go
// names of fields and types, so the fields must be named and ordered as stock's are,
// and names pairs each of our types with stock's: "cpus.record", "state.CPUManagerCheckpoint".
// Where one name begins another, the longer goes first. A pointer dumps unlike its
// target, and a nil map or slice unlike an empty one.
func Sum[T any](value T, names ...string) uint64 {
	text := dump.ForHash(value)
	for pair := range slices.Chunk(names, 2) {
		text = strings.ReplaceAll(text, pair[0], pair[1])
	}
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(text)) // a hash takes every write
	return uint64(hash.Sum32())
}

// ErrChecksum is for a check that finds another sum than the file states.
var ErrChecksum = errors.New("the checksum does not match")

// Save replaces the file with the value as JSON, in one step that survives a power cut.
func Save[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return atomicfile.Write(path, data, 0o600)
}

// Load decodes the file over value, and asks check whether it can be used. It returns
// false if there is no file, or if it is empty, corrupt or fails the check: then it
// is renamed to path.rejected, and value must be discarded. An error is one of I/O.
func Load[T any](path string, value *T, check func(*T) error) (bool, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("read a checkpoint: %w", err)
	}
	if err = json.Unmarshal(data, value); err == nil {
		err = check(value)
	}
	if err == nil {
		return true, nil
	}
	slog.Warn("A checkpoint cannot be used, so it is set aside and rebuilt", "file", path, "kept", path+".rejected", "err", err)
	if err := os.Rename(path, path+".rejected"); err != nil {
		return false, fmt.Errorf("set a checkpoint aside: %w", err)
	}
	return false, nil
}

// A PolicyRecord is the contents of the CPU or the memory policy's checkpoint.
type PolicyRecord interface {
	// Policy names the policy that wrote the record, and reports whether the checksum holds.
	Policy() (name string, intact bool)
}

// LoadPolicy is Load for a file that only the policy which wrote it can use. check may be nil.
func LoadPolicy[T PolicyRecord](path, policy string, value *T, check func(*T) error) (bool, error) {
	return Load(path, value, func(value *T) error {
		switch name, intact := (*value).Policy(); {
		case !intact:
			return ErrChecksum
		case name != policy:
			return fmt.Errorf("it is of the policy %q, and the policy is now %q", name, policy)
		case check == nil:
			return nil
		}
		return check(value)
	})
}
