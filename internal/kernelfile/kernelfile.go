// Package kernelfile reads the small text files of /proc and of cgroups. A scrape
// reads thousands, so a Reader keeps its buffer and its folders, and makes no os.File.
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

// page is the unit in which the kernel produces these files.
const page = 4096

// A Reader reads the files of one folder at a time. Its zero value is ready for
// use by one goroutine, and must be closed.
type Reader struct {
	// bases are the folders that it holds open.
	bases map[string]int
	// The chosen folder is below base, if entered.
	entered bool
	base    int
	below   string
	text    []byte
}

// Enter chooses the folder for the reads that follow. After a failure, they fail too.
func (r *Reader) Enter(dir string) error { return r.EnterBelow(dir, "") }

// EnterBelow chooses a folder by its path within base. Each step of a path through cgroups is
// costly, so base stays open until Close: many folders should share it. Only base has to exist.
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

// Close leaves all folders. The Reader can be used again.
func (r *Reader) Close() {
	for _, fd := range r.bases {
		_ = unix.Close(fd)
	}
	r.bases, r.entered = nil, false
}

// Text returns a file's text, which lasts until the next read. It is empty if the file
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
		r.text = slices.Grow(r.text, page)
		n, err := unix.Read(fd, r.text[len(r.text):cap(r.text)])
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return nil
		}
		// The kernel stops early only at the end, or before a line that would overflow its page.
		if r.text = r.text[:len(r.text)+n]; n < page/2 {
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

// Numbers fills a list from the words of a text.
func Numbers(text []byte, into []uint64) {
	for word := range bytes.FieldsSeq(text) {
		if len(into) == 0 {
			return
		}
		into[0], into = Number(word), into[1:]
	}
}
