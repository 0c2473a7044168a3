package stats

import (
	"bufio"
	"io"
	"math"
	"strconv"
	"strings"
	"time"
)

// A textWriter streams Prometheus's text format. The client library would build, sort and check
// tens of thousands of objects for each scrape.
type textWriter struct {
	out              *bufio.Writer
	name, kind, help string
	// pending is true until the family's first sample.
	pending bool
}

const counter, gauge = "counter", "gauge"

func newTextWriter(w io.Writer) *textWriter { return &textWriter{out: bufio.NewWriterSize(w, 32<<10)} }

// family starts a metric, all of whose samples must follow. One without samples is left out.
func (w *textWriter) family(name, kind, help string) {
	w.name, w.kind, w.help, w.pending = name, kind, help, true
}

// series writes one sample. labels and more come from labelSet. A zero at omits the timestamp.
func (w *textWriter) series(labels, more string, value float64, at time.Time) {
	const longLine = 2048
	if w.out.Available() < longLine {
		_ = w.out.Flush() // The writer keeps its error for the last flush.
	}
	line := w.out.AvailableBuffer()
	write := func(parts ...string) {
		for _, part := range parts {
			line = append(line, part...)
		}
	}
	if w.pending {
		write("# HELP ", w.name, " ", w.help, "\n# TYPE ", w.name, " ", w.kind, "\n")
		w.pending = false
	}
	switch {
	case labels == "":
		write(w.name, " ")
	case more == "":
		write(w.name, "{", labels, "} ")
	default:
		write(w.name, "{", labels, ",", more, "} ")
	}
	if value == math.Trunc(value) && value < 1<<53 {
		line = strconv.AppendInt(line, int64(value), 10)
	} else {
		line = strconv.AppendFloat(line, value, 'g', -1, 64)
	}
	if !at.IsZero() {
		line = strconv.AppendInt(append(line, ' '), at.UnixMilli(), 10)
	}
	_, _ = w.out.Write(append(line, '\n'))
}

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// labelSet formats alternating label names and values, without braces.
func labelSet(pairs ...string) string {
	var text strings.Builder
	size := 0
	for _, word := range pairs {
		size += len(word) + 2
	}
	text.Grow(size)
	for i := 0; i < len(pairs); i += 2 {
		if i > 0 {
			text.WriteByte(',')
		}
		text.WriteString(pairs[i])
		text.WriteString(`="`)
		text.WriteString(labelEscaper.Replace(strings.ToValidUTF8(pairs[i+1], "\uFFFD")))
		text.WriteByte('"')
	}
	return text.String()
}

// A row is a cgroup's sample and the labels of its series.
type row struct {
	*sample
	labels     string
	started    time.Time
	interfaces []netInterface
	// container is nil unless the row is of one of a pod's containers.
	container *cgroupInfo
}

// each writes a family that has one series for each row.
func (w *textWriter) each(rows []row, name, kind, help string, value func(*row) float64) {
	w.family(name, kind, help)
	for i := range rows {
		w.series(rows[i].labels, "", value(&rows[i]), rows[i].Time)
	}
}

func (w *textWriter) startTimes(rows []row) {
	w.family("container_start_time_seconds", gauge, "When the container started, in seconds since 1970.")
	for _, row := range rows {
		w.series(row.labels, "", float64(row.started.UnixMilli())/1000, time.Time{})
	}
}

func filterRows(rows []row, test func(*row) bool) (chosen []row) {
	for i := range rows {
		if test(&rows[i]) {
			chosen = append(chosen, rows[i])
		}
	}
	return chosen
}
