package logs

import (
	"bufio"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A segment is one open file of a container's log, live or rotated. Rotation renames and compresses it, so it
// is identified by the time of its first record.
type segment struct {
	file *os.File
	info fs.FileInfo
	// text reads the records: the file itself, or what it decompresses to.
	text io.Reader
	// began is zero until the first record has been seen.
	began time.Time
}

func (s *segment) close() { _ = s.file.Close() }

// start returns the time of the segment's first record, or zero if it has none yet.
func (s *segment) start() time.Time {
	if s.began.IsZero() {
		head := make([]byte, maxHeader)
		n, _ := s.file.ReadAt(head, 0) // A short file is no error, and a real one will show on the next read.
		h, _ := parseHeader(head[:n])
		s.began = h.time
	}
	return s.began
}

// openPlain opens a regular file, and does not decompress it.
func (d logDir) openPlain(name string) (*segment, error) {
	// Without O_NONBLOCK, a named pipe would hold this call for ever.
	file, err := openAt(d.dir, name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a regular file", file.Name())
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &segment{file: file, info: info, text: file}, nil
}

// openRotated opens a rotated log in whichever form it has now.
func (d logDir) openRotated(name string) (*segment, error) {
	s, err := d.openPlain(name)
	if !errors.Is(err, fs.ErrNotExist) {
		return s, err
	}
	if s, err = d.openPlain(name + gzipSuffix); err != nil {
		return nil, err
	}
	unzipped, err := gzip.NewReader(s.file)
	if err != nil {
		s.close()
		return nil, &fs.PathError{Op: "decompress", Path: s.file.Name(), Err: err}
	}
	text := bufio.NewReader(unzipped)
	head, _ := text.Peek(maxHeader)
	h, _ := parseHeader(head)
	s.text, s.began = text, h.time
	return s, nil
}

// openNewest opens the live file or, in the midst of a rotation, the file that was live.
func (d logDir) openNewest() (*segment, error) {
	s, err := d.openPlain(d.live)
	if errors.Is(err, fs.ErrNotExist) {
		if names, _ := d.rotated(); len(names) > 0 {
			return d.openPlain(names[len(names)-1])
		}
	}
	return s, err
}

// predecessor opens the newest rotated file, which is never compressed, if it came before current.
func (d logDir) predecessor(current *segment) *segment {
	names, _ := d.rotated()
	if len(names) == 0 {
		return nil
	}
	s, err := d.openPlain(names[len(names)-1])
	if err != nil {
		return nil
	}
	if began := current.start(); os.SameFile(s.info, current.info) || !began.IsZero() && s.start().After(began) {
		s.close()
		return nil
	}
	return s
}

// successor opens the segment that follows current, which began at the given
// time, or returns nil if there is none yet.
func (d logDir) successor(current *segment, began time.Time) (*segment, error) {
	// The live file is opened before the others are listed, so that a rotation in between hides nothing.
	next, err := d.openPlain(d.live)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if next != nil && os.SameFile(next.info, current.info) {
		next.close()
		return nil, nil
	}
	// Rotated files that cannot be listed or opened have been removed since.
	names, _ := d.rotated()
	for _, name := range names {
		s, err := d.openRotated(name)
		if err != nil {
			continue
		}
		if s.start().After(began) && !os.SameFile(s.info, current.info) {
			if next != nil {
				next.close()
			}
			return s, nil
		}
		s.close()
	}
	return next, nil
}
