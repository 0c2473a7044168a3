// Package nodelog serves /logs: the files under /var/log, and queries for the logs of the node's services.
package nodelog

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os/exec"
	"path"
	"strings"
	"time"

	"keelson/internal/gates"
)

// These bound the queries for services.
const (
	queryTimeout = 30 * time.Second
	maxOutput    = 256 << 20
	maxQueries   = 4
)

// A Handler serves the paths below /logs, without that prefix.
type Handler struct {
	files confinedFS
	// queries is enableSystemLogQuery.
	queries bool
	gates   gates.Set
	running chan struct{}
}

// New returns a handler for the logs in dir.
func New(dir string, queries bool, set gates.Set) *Handler {
	return &Handler{files: confinedFS(dir), queries: queries, gates: set, running: make(chan struct{}, maxQueries)}
}

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	q, err := parseQuery(r.URL.Query())
	invalid := q.validate()
	switch {
	case !h.queries || err == nil && !q.hasSubject() && len(q.filters()) == 0:
		http.FileServerFS(h.files).ServeHTTP(w, r)
	case !h.gates.On("NodeLogQuery"):
		http.Error(w, "enableSystemLogQuery needs the feature gate NodeLogQuery", http.StatusMethodNotAllowed)
	case err != nil:
		http.Error(w, err.Error(), http.StatusBadRequest)
	case r.URL.Path != "/":
		http.Error(w, "path not allowed in query mode", http.StatusNotAcceptable)
	case invalid != nil:
		http.Error(w, invalid.Error(), http.StatusNotAcceptable)
	case len(q.files) > 0:
		h.serveFile(w, r, q.files[0])
	default:
		h.serveServices(w, r, q)
	}
}

func (h *Handler) serveFile(w http.ResponseWriter, r *http.Request, name string) {
	name = path.Clean(strings.TrimLeft(name, "/"))
	if _, err := fs.Stat(h.files, name); err != nil || !fs.ValidPath(name) {
		http.Error(w, fmt.Sprintf("query: there is no log %.256q", name), http.StatusNotAcceptable)
		return
	}
	http.ServeFileFS(w, r, h.files, name)
}

func (h *Handler) serveServices(w http.ResponseWriter, r *http.Request, q query) {
	select {
	case h.running <- struct{}{}:
		defer func() { <-h.running }()
	default:
		w.Header().Set("Retry-After", "1")
		http.Error(w, fmt.Sprintf("%d queries are running already", maxQueries), http.StatusTooManyRequests)
		return
	}
	ctx, cancel := context.WithTimeout(r.Context(), queryTimeout)
	defer cancel()
	// Without this, a client that does not read would keep its turn.
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(queryTimeout))
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	out := &boundedWriter{ctx: ctx, to: w, left: maxOutput}
	var units, files []string
	for _, service := range q.services {
		if inJournal(ctx, service) {
			units = append(units, "--unit="+service)
		} else {
			files = append(files, service)
		}
	}
	if len(units) > 0 {
		// journalctl's own complaints, such as of a boot that it lacks, are the answer.
		_ = journalctl(ctx, out, out, append(units, q.filters()...)...)
	}
	for _, service := range files {
		if len(q.filters()) > 0 {
			_, _ = fmt.Fprintf(out, "\n%s is not in the journal, and a log file cannot be filtered: ask with no other parameter\n", service)
		} else if err := h.copyLogFile(out, service); err != nil {
			_, _ = fmt.Fprintf(out, "\n%v\n", err)
		}
	}
	if out.left < 0 || ctx.Err() != nil {
		// The status may be sent already, so only this tells the client that the log is incomplete.
		panic(http.ErrAbortHandler)
	}
}

func journalctl(ctx context.Context, stdout, stderr io.Writer, options ...string) error {
	cmd := exec.CommandContext(ctx, "journalctl", append([]string{"--utc", "--no-pager", "--output=short-precise"}, options...)...)
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = stdout, stderr, time.Second
	return cmd.Run()
}

// inJournal is false on a node without journalctl too.
func inJournal(ctx context.Context, service string) bool {
	last := &boundedWriter{ctx: ctx, to: io.Discard, left: maxOutput}
	return journalctl(ctx, last, nil, "--quiet", "--lines=1", "--unit="+service) == nil && last.left < maxOutput
}

// copyLogFile copies the first file that is named after a service.
func (h *Handler) copyLogFile(to io.Writer, service string) error {
	for _, name := range []string{service, service + ".log", path.Join(service, service+".log")} {
		if info, err := fs.Stat(h.files, name); errors.Is(err, fs.ErrNotExist) || err == nil && info.IsDir() {
			continue
		}
		file, err := h.files.Open(name)
		if err == nil {
			_, err = io.Copy(to, file)
			_ = file.Close()
		}
		if err != nil {
			return fmt.Errorf("read the log of %s: %w", service, err)
		}
		return nil
	}
	return fmt.Errorf("log not found for %s", service)
}

// A boundedWriter fails once its context has ended, or it has been given too much.
type boundedWriter struct {
	ctx  context.Context
	to   io.Writer
	left int
}

func (b *boundedWriter) Write(p []byte) (int, error) {
	if b.left -= len(p); b.left < 0 || b.ctx.Err() != nil {
		return 0, io.ErrShortWrite
	}
	return b.to.Write(p)
}
