package systemd

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/coreos/go-systemd/v22/journal"
)

// maxLine is below journald's limit of 48 KiB, past which it starts another entry.
const maxLine = 47 << 10

// NewLogger returns a logger that writes "text" or "json" to standard error. If
// that is the journal, each record has its priority.
func NewLogger(format string, verbosity int) *slog.Logger {
	toJournal, _ := journal.StderrIsJournalStream() // A JOURNAL_STREAM that does not parse is not ours.
	return slog.New(newHandler(os.Stderr, format, verbosity, toJournal))
}

func newHandler(out io.Writer, format string, verbosity int, toJournal bool) slog.Handler {
	// Installers pass -v=2 as a matter of course, so debug lines start at 4, as in stock.
	options := &slog.HandlerOptions{Level: slog.Level(-verbosity)}
	// Both formats escape line breaks, so a record is one line whatever it holds.
	plain := func(out io.Writer) slog.Handler {
		if format == "json" {
			return slog.NewJSONHandler(out, options)
		}
		return slog.NewTextHandler(out, options)
	}
	if !toJournal {
		return plain(out)
	}
	at := func(priority journal.Priority) slog.Handler { return plain(priorityWriter{out, priority}) }
	return byLevel{at(journal.PriDebug), at(journal.PriInfo), at(journal.PriWarning), at(journal.PriErr)}
}

// A priorityWriter prefixes each line with a journal priority, and truncates it to maxLine.
type priorityWriter struct {
	out      io.Writer
	priority journal.Priority
}

func (w priorityWriter) Write(line []byte) (int, error) {
	size := len(line)
	if size > maxLine {
		line = append(bytes.ToValidUTF8(line[:maxLine], nil), "...\n"...)
	}
	_, err := fmt.Fprintf(w.out, "<%d>%s", w.priority, line)
	return size, err
}

// byLevel has a handler each for debug, info, warning and error records.
type byLevel [4]slog.Handler

// of relies on slog's named levels being 4 apart.
func (h byLevel) of(level slog.Level) slog.Handler { return h[min(max(level-slog.LevelDebug, 0)/4, 3)] }

func (h byLevel) Enabled(ctx context.Context, level slog.Level) bool {
	return h.of(level).Enabled(ctx, level)
}

func (h byLevel) Handle(ctx context.Context, r slog.Record) error {
	return h.of(r.Level).Handle(ctx, r)
}

func (h byLevel) WithAttrs(attrs []slog.Attr) slog.Handler {
	for i := range h {
		h[i] = h[i].WithAttrs(attrs)
	}
	return h
}

func (h byLevel) WithGroup(name string) slog.Handler {
	for i := range h {
		h[i] = h[i].WithGroup(name)
	}
	return h
}
