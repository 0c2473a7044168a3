package safepath

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// ReadFile returns the contents of a regular file beneath the trusted directory dir, which Open finds. It refuses
// one of more than limit bytes. A pipe or a device is never opened for reading, which could block or have effects.
func ReadFile(dir, path string, limit int64) ([]byte, error) {
	root, err := OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer discard(root)
	found, err := Open(root, path)
	if err != nil {
		return nil, err
	}
	defer discard(found)
	if info, err := found.Stat(); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	// This is the same file, whatever its name leads to by now. Without O_NONBLOCK, a lease on it would hold up the call.
	file, err := os.OpenFile(ProcPath(found), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer discard(file)
	data, err := io.ReadAll(io.LimitReader(file, limit+1))
	if int64(len(data)) > limit {
		return nil, fmt.Errorf("it is larger than the limit of %d bytes", limit)
	}
	return data, err
}
