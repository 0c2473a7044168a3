package logs

import (
	"errors"
	"fmt"
	"io"
)

// Tail returns the last lines that a container printed, cut to their last maxBytes.
func Tail(path string, lines int, maxBytes int) (string, error) {
	dir, err := openLogDir(path)
	if err != nil {
		return "", err
	}
	defer dir.close()
	live, err := dir.openPlain(dir.live)
	if err != nil {
		return "", err
	}
	defer live.close()
	end := lastBytes{limit: max(maxBytes, 0)}
	d := &decoder{out: &end}
	// This scan limit covers maxBytes of output even in records of one byte each, plus the longest record that a
	// runtime writes.
	start, err := dir.seekTail(live, d, int64(lines), int64(end.limit)*maxHeader+1<<20)
	if err == nil {
		_, err = io.Copy(d, io.NewSectionReader(live.file, start, live.info.Size()-start))
	}
	if err != nil {
		return "", fmt.Errorf("read %s: %w", path, err)
	}
	return string(end.kept), nil
}

// seekTail returns the offset of the last lines in current. If that has too few, as just after a rotation, it
// first writes the rest to dec from the previous file. It scans at most maxScan bytes of each file.
func (d logDir) seekTail(current *segment, dec *decoder, lines, maxScan int64) (int64, error) {
	find := func(s *segment) (start int64, err error) {
		from := max(s.info.Size()-maxScan, 0)
		size := s.info.Size() - from
		if start, lines, err = tailOffset(io.NewSectionReader(s.file, from, size), size, lines); err != nil {
			return 0, fmt.Errorf("find the end of %s: %w", s.file.Name(), err)
		}
		return from + start, nil
	}
	start, err := find(current)
	if err != nil || start > 0 || lines == 0 {
		return start, err
	}
	earlier := d.predecessor(current)
	if earlier == nil {
		return 0, nil
	}
	defer earlier.close()
	if start, err = find(earlier); err == nil {
		_, err = io.Copy(dec, io.NewSectionReader(earlier.file, start, earlier.info.Size()-start))
	}
	dec.nextFile()
	return 0, err
}

type lastBytes struct {
	limit int
	kept  []byte
}

func (l *lastBytes) Write(p []byte) (int, error) {
	l.kept = append(l.kept, p...)
	l.kept = l.kept[max(len(l.kept)-l.limit, 0):]
	return len(p), nil
}

// tailOffset returns the offset of a log's last lines, and how many of them are missing. A line that was split
// into several records counts once, and a record that is still being written not at all.
func tailOffset(file io.ReaderAt, size, lines int64) (offset, missing int64, _ error) {
	const block = 32 << 10
	buffer := make([]byte, block+maxHeader)
	// recordEnd is the end of the record being scanned, once a newline has been seen.
	recordEnd, last := int64(-1), true
	for high := size; high > 0; high -= block {
		low := max(high-block, 0)
		n, err := file.ReadAt(buffer, low)
		if err != nil && (!errors.Is(err, io.EOF) || int64(n) < high-low) {
			return 0, 0, err
		}
		for at := high; at > low || at == 0; at-- {
			if at > 0 && buffer[at-low-1] != '\n' {
				continue
			}
			if h, ok := parseHeader(buffer[at-low : n]); ok && recordEnd >= 0 && (last || !h.partial) {
				if lines <= 0 {
					return recordEnd, 0, nil
				}
				lines, last = lines-1, false
			}
			recordEnd = at
		}
	}
	return 0, lines, nil
}
