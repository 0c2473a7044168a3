package logs

import (
	"errors"
	"fmt"
	"io"
)

// Tail returns the last lines that a container printed, cut to their last maxBytes.
func Tail(path string, lines int, maxBytes int) (string, error) {
	f, err := openFolder(path)
	if err != nil {
		return "", err
	}
	defer f.close()
	file, info, err := f.open(f.live)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	start, err := tailOffset(file, info.Size(), int64(lines))
	if err != nil {
		return "", fmt.Errorf("read %s: %w", path, err)
	}
	end := lastBytes{limit: max(maxBytes, 0)}
	if _, err := io.Copy(&decoder{out: &end}, io.NewSectionReader(file, start, info.Size()-start)); err != nil {
		return "", fmt.Errorf("read %s: %w", path, err)
	}
	return string(end.kept), nil
}

// lastBytes keeps the end of what is written to it.
type lastBytes struct {
	limit int
	kept  []byte
}

func (l *lastBytes) Write(p []byte) (int, error) {
	l.kept = append(l.kept, p...)
	l.kept = l.kept[max(len(l.kept)-l.limit, 0):]
	return len(p), nil
}

// tailOffset returns where the last lines of a log begin. A line that was split
// into several records counts once, and a record still being written not at all.
func tailOffset(file io.ReaderAt, size, lines int64) (int64, error) {
	const block = 32 << 10
	buffer := make([]byte, block+maxHeader)
	// recordEnd is the end of the record being scanned, once a newline has been seen.
	recordEnd, last := int64(-1), true
	for high := size; high > 0; high -= block {
		low := max(high-block, 0)
		n, err := file.ReadAt(buffer, low)
		if err != nil && (!errors.Is(err, io.EOF) || int64(n) < high-low) {
			return 0, err
		}
		for at := high; at > low || at == 0; at-- {
			if at > 0 && buffer[at-low-1] != '\n' {
				continue
			}
			if h, ok := parseHeader(buffer[at-low : n]); ok && recordEnd >= 0 && (last || !h.partial) {
				if lines <= 0 {
					return recordEnd, nil
				}
				lines, last = lines-1, false
			}
			recordEnd = at
		}
	}
	return 0, nil
}
