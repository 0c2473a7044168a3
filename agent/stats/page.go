package stats

import (
	"bufio"
	"io"
	"math"
	"strconv"
	"strings"
	"time"
)

// A page writes Prometheus's text format straight to its reader. The client library
// would build, sort and check tens of thousands of objects for each scrape.
type page struct {
	out              *bufio.Writer
	name, kind, help string
	// pending is true until the family's first sample.
	pending bool
}

const counter, gauge = "counter", "gauge"

func newPage(w io.Writer) *page { return &page{out: bufio.NewWriterSize(w, 32<<10)} }

// family starts a metric, all of whose samples must follow. One without samples is left out.
func (p *page) family(name, kind, help string) {
	p.name, p.kind, p.help, p.pending = name, kind, help, true
}

// sample writes one series. labels and more are from labelSet, and at may be zero.
func (p *page) sample(labels, more string, value float64, at time.Time) {
	const longLine = 2048
	if p.out.Available() < longLine {
		_ = p.out.Flush() // The writer keeps its error for the last flush.
	}
	line := p.out.AvailableBuffer()
	write := func(parts ...string) {
		for _, part := range parts {
			line = append(line, part...)
		}
	}
	if p.pending {
		write("# HELP ", p.name, " ", p.help, "\n# TYPE ", p.name, " ", p.kind, "\n")
		p.pending = false
	}
	switch {
	case labels == "":
		write(p.name, " ")
	case more == "":
		write(p.name, "{", labels, "} ")
	default:
		write(p.name, "{", labels, ",", more, "} ")
	}
	if value == math.Trunc(value) && value < 1<<53 {
		line = strconv.AppendInt(line, int64(value), 10)
	} else {
		line = strconv.AppendFloat(line, value, 'g', -1, 64)
	}
	if !at.IsZero() {
		line = strconv.AppendInt(append(line, ' '), at.UnixMilli(), 10)
	}
	_, _ = p.out.Write(append(line, '\n'))
}

// labelSet spells names and their values, which alternate.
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
		for _, c := range pairs[i+1] {
			switch c {
			case '\\', '"':
				text.WriteByte('\\')
			case '\n':
				text.WriteByte('\\')
				c = 'n'
			}
			text.WriteRune(c)
		}
		text.WriteByte('"')
	}
	return text.String()
}

// A row is a reading and the labels of its series.
type row struct {
	*reading
	labels  string
	started time.Time
	links   []link
}

// each writes a family that has one series for each row.
func (p *page) each(rows []row, name, kind, help string, value func(*row) float64) {
	p.family(name, kind, help)
	for i := range rows {
		p.sample(rows[i].labels, "", value(&rows[i]), rows[i].Time)
	}
}

func (p *page) startTimes(rows []row) {
	p.family("container_start_time_seconds", gauge, "When the container started, in seconds since 1970.")
	for _, row := range rows {
		p.sample(row.labels, "", float64(row.started.UnixMilli())/1000, time.Time{})
	}
}

func where(rows []row, test func(*row) bool) (chosen []row) {
	for i := range rows {
		if test(&rows[i]) {
			chosen = append(chosen, rows[i])
		}
	}
	return chosen
}
