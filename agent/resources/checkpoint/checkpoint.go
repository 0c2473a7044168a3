// Package checkpoint reads and writes the files that record which container has which resources.
// They are in stock's format, checksum included, so that either agent can take over from the other.
package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"log/slog"
	"os"
	"strings"

	"k8s.io/utils/dump"

	"keelson/internal/atomicfile"
)

// Sum returns stock's checksum of a value. Stock hashes a dump that includes the Go names of types and
// fields, so the fields must be named and ordered as stock's are, and names must pair each of our types with
// stock's, as in "cpus.cpuCheckpoint", "state.CPUManagerCheckpoint". If one name is a prefix of another, the
// longer goes first. A pointer and its target hash differently, as do a nil and an empty map or slice.
func Sum(value any, names ...string) uint64 {
	text := strings.NewReplacer(names...).Replace(dump.ForHash(value))
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(text)) // a hash never fails
	return uint64(hash.Sum32())
}

// ErrChecksum means that a file's contents do not match the checksum stored in it.
var ErrChecksum = errors.New("the checksum does not match")

// Save replaces the file with the value as JSON, atomically and durably.
func Save[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return atomicfile.Write(path, data, 0o600)
}

// Load decodes the file into value and validates it with check. It returns false if there is no
// usable file, and value must then be discarded. A file that is empty, corrupt or fails the check
// is renamed to path.rejected. Only I/O failures are errors.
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

// Put sets one container's entry in a map by pod and container name.
func Put[M ~map[K]map[string]V, K ~string, V any](entries M, pod K, container string, value V) {
	if entries[pod] == nil {
		entries[pod] = map[string]V{}
	}
	entries[pod][container] = value
}

// A PolicyState is the contents of the CPU or the memory policy's checkpoint.
type PolicyState interface {
	// Policy returns the name of the policy that wrote the file, and whether the checksum matches.
	Policy() (name string, intact bool)
}

// LoadPolicy is Load that also rejects a wrong checksum, or a file of another policy. check may be nil.
func LoadPolicy[T PolicyState](path, policy string, value *T, check func(*T) error) (bool, error) {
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
