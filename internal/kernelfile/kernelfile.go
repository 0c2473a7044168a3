// Package kernelfile reads the small text files of /proc and of cgroups. A scrape reads thousands
// of them, so a Reader reuses its buffer and its folders' descriptors, and avoids os.File.
package kernelfile

import (
	"bytes"
	"errors"
	"io/fs"
	"iter"
	"math"
	"slices"

	"golang.org/x/sys/unix"
)

// pageSize is the unit in which the kernel produces these files.
const pageSize = 4096

// A Reader reads the files of one folder at a time. Its zero value is ready for
// use by one goroutine, and must be closed.
type Reader struct {
	// bases maps each folder that is held open to its descriptor.
	bases map[string]int
	// If entered, the current folder is the path below, relative to the descriptor base.
	entered bool
	base    int
	below   string
	text    []byte
}

// Enter sets the folder for the reads that follow. If it fails, those reads return nothing.
func (r *Reader) Enter(dir string) error { return r.EnterBelow(dir, "") }

// EnterBelow is Enter for a path relative to base. Each component of a cgroup path is slow to
// resolve, so base stays open until Close, and many folders should share it. Only base has to exist.
func (r *Reader) EnterBelow(base, below string) error {
	r.entered = false
	fd, open := r.bases[base]
	if !open {
		var err error
		if fd, err = unix.Open(base, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
			return &fs.PathError{Op: "open", Path: base, Err: err}
		}
		if r.bases == nil {
			r.bases = map[string]int{}
		}
		r.bases[base] = fd
	}
	r.entered, r.base, r.below = true, fd, below
	return nil
}

// Close closes the open folders. The Reader can be used again.
func (r *Reader) Close() {
	for _, fd := range r.bases {
		_ = unix.Close(fd)
	}
	r.bases, r.entered = nil, false
}

// Text returns a file's contents, which are valid until the next read. They are empty if the file
// cannot be read: which files exist depends on the kernel, and any may vanish at any time.
func (r *Reader) Text(name string) []byte {
	if !r.entered {
		return nil
	}
	if r.below != "" {
		name = r.below + "/" + name
	}
	fd, err := unix.Openat(r.base, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer func() { _ = unix.Close(fd) }()
	r.text = r.text[:0]
	for {
		r.text = slices.Grow(r.text, pageSize)
		n, err := unix.Read(fd, r.text[len(r.text):cap(r.text)])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return nil
		}
		// A read is short only at the end of the file, or before a line that would overflow the kernel's
		// page. So a very short one is the last, which saves the read that returns zero.
		if r.text = r.text[:len(r.text)+n]; n < pageSize/2 {
			return r.text
		}
	}
}

// Number returns the number at the start of a file.
func (r *Reader) Number(name string) uint64 { return Number(r.Text(name)) }

// Number returns the digits at the start of a text, after any blanks, or else zero.
func Number(text []byte) (n uint64) {
	for _, c := range bytes.TrimLeft(text, " \t") {
		if c < '0' || c > '9' {
			break
		}
		if n > (math.MaxUint64-9)/10 {
			return math.MaxUint64
		}
		n = n*10 + uint64(c-'0')
	}
	return n
}

// Lines yields the first word of each line, and the rest of it.
func Lines(text []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, rest []byte) bool) {
		for line := range bytes.Lines(text) {
			if key, rest, _ := bytes.Cut(line, []byte{' '}); !yield(key, rest) {
				return
			}
		}
	}
}

// Field returns the number on the line that starts with a key, or else zero.
func Field(text []byte, key string) uint64 {
	for found, rest := range Lines(text) {
		if string(found) == key {
			return Number(rest)
		}
	}
	return 0
}

// Numbers parses the first len(into) words of a text as numbers.
func Numbers(text []byte, into []uint64) {
	for word := range bytes.FieldsSeq(text) {
		if len(into) == 0 {
			return
		}
		into[0], into = Number(word), into[1:]
	}
}
