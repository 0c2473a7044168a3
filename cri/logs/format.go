package logs

import (
	"bytes"
	"errors"
	"io"
	"time"
)

// A record is one line of a log file: "<time> <stream> <tags> <text>\n". The tag P marks a partial line, which
// the next record continues.
const (
	// maxHeader bounds all that comes before a record's text.
	maxHeader = 128
	// timeLayout has a fixed width, so that printed lines align and sort.
	timeLayout = "2006-01-02T15:04:05.000000000Z07:00"
)

// errLimit ends a read that has written as many bytes as were asked for.
var errLimit = errors.New("the byte limit was reached")

type header struct {
	time    time.Time
	partial bool
	// size is the header's length in the file.
	size int
}

// parseHeader reads the header at the start of b, or reports that no whole one is there.
func parseHeader(b []byte) (header, bool) {
	b = b[:min(len(b), maxHeader)]
	b, _, _ = bytes.Cut(b, []byte("\n"))
	stamp, rest, _ := bytes.Cut(b, []byte(" "))
	stream, rest, _ := bytes.Cut(rest, []byte(" "))
	tags, rest, whole := bytes.Cut(rest, []byte(" "))
	if !whole || string(stream) != "stdout" && string(stream) != "stderr" {
		return header{}, false
	}
	var h header
	if err := h.time.UnmarshalText(stamp); err != nil {
		return header{}, false
	}
	first, _, _ := bytes.Cut(tags, []byte(":"))
	h.partial, h.size = string(first) == "P", len(b)-len(rest)
	return h, true
}

// A decoder takes a log file's bytes in chunks of any size, and writes what the container printed. It buffers
// at most one header between writes, however long a line is, and skips malformed records.
type decoder struct {
	out        io.Writer
	since      time.Time
	timestamps bool

	// consumed counts the bytes decoded.
	consumed int64
	// pending is the start of a record whose header is not whole yet.
	pending []byte
	// inText is true between a header and its newline.
	inText, skip, partial bool
	// midLine is true when the last record written was partial.
	midLine bool
	buffer  []byte
}

func (d *decoder) Write(p []byte) (int, error) {
	d.consumed += int64(len(p))
	d.buffer = d.buffer[:0]
	for rest := p; len(rest) > 0; {
		if d.inText {
			rest = d.text(rest)
		} else {
			rest = d.header(rest)
		}
	}
	if len(d.buffer) == 0 {
		return len(p), nil
	}
	_, err := d.out.Write(d.buffer)
	return len(p), err
}

func (d *decoder) header(p []byte) (rest []byte) {
	buffered := len(d.pending)
	d.pending = append(d.pending, p[:min(len(p), maxHeader-buffered)]...)
	h, ok := parseHeader(d.pending)
	if !ok && len(d.pending) < maxHeader && bytes.IndexByte(d.pending, '\n') < 0 {
		return nil
	}
	d.pending = d.pending[:0]
	d.inText, d.partial, d.skip = true, h.partial, !ok || h.time.Before(d.since)
	if !ok {
		return p
	}
	if !d.skip {
		if d.timestamps && !d.midLine {
			d.buffer = append(h.time.AppendFormat(d.buffer, timeLayout), ' ')
		}
		d.midLine = h.partial
	}
	return p[h.size-buffered:]
}

func (d *decoder) text(p []byte) (rest []byte) {
	text, rest, ended := bytes.Cut(p, []byte("\n"))
	d.inText = !ended
	if !d.skip {
		d.buffer = append(d.buffer, text...)
		if ended && !d.partial {
			d.buffer = append(d.buffer, '\n')
		}
	}
	return rest
}

// nextFile discards the state of a record that the end of its file truncated.
func (d *decoder) nextFile() { d.pending, d.inText = d.pending[:0], false }

// A limitWriter writes at most left bytes, and returns errLimit with the last of them.
type limitWriter struct {
	out  io.Writer
	left int64
}

func (l *limitWriter) Write(p []byte) (int, error) {
	n, err := l.out.Write(p[:min(int64(len(p)), l.left)])
	if l.left -= int64(n); err == nil && l.left == 0 {
		err = errLimit
	}
	return n, err
}
