package logs

import (
	"context"
	"errors"
	"io"
	"math"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/wake"
)

const (
	// While a followed log does not grow, the container's status is checked with a back-off between these two.
	minStatusInterval = 50 * time.Millisecond
	maxStatusInterval = time.Second
	// flushTime is how long a rotated file must go unwritten to count as
	// complete. The runtime opens the new file before it has flushed the old.
	flushTime = 200 * time.Millisecond
)

// Containers is the part of CRI that reading logs needs.
type Containers interface {
	ContainerStatus(ctx context.Context, in *rt.ContainerStatusRequest, opts ...grpc.CallOption) (*rt.ContainerStatusResponse, error)
}

// Options choose what of a log is read.
type Options struct {
	// Follow keeps reading until the container exits.
	Follow     bool
	Timestamps bool
	Since      time.Time
	// TailLines is nil for all of the live file.
	TailLines *int64
	// LimitBytes is zero for no limit.
	LimitBytes int64
}

// A Reader opens containers' logs.
type Reader struct {
	runtime Containers
	changes notifier
}

// NewReader returns a reader for the runtime's containers.
func NewReader(runtime Containers) *Reader { return &Reader{runtime: runtime} }

// Run wakes followers when their logs change, until ctx ends.
func (r *Reader) Run(ctx context.Context) error {
	r.changes.run(ctx)
	return nil
}

// A Log is a container's log, opened for one request.
type Log struct {
	reader            *Reader
	containerID, path string
	dir               logDir
	current           *segment
	// began is when the latest segment with any record began, or else when the log was opened.
	began time.Time
}

// Open finds a container's log. The caller closes it.
func (r *Reader) Open(ctx context.Context, containerID string) (*Log, error) {
	reply, err := r.runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: containerID})
	if err != nil {
		return nil, err
	}
	return r.OpenAt(containerID, reply.GetStatus().GetLogPath())
}

// OpenAt is Open for a log whose path is known, so the runtime need not have the container.
func (r *Reader) OpenAt(containerID, path string) (_ *Log, err error) {
	l := &Log{reader: r, containerID: containerID, path: path, began: time.Now()}
	if l.dir, err = openLogDir(l.path); err != nil {
		return nil, err
	}
	if l.current, err = l.dir.openNewest(); err != nil {
		l.dir.close()
		return nil, err
	}
	return l, nil
}

// Close releases the log's files.
func (l *Log) Close() {
	l.current.close()
	l.dir.close()
}

// Copy writes what the container printed, on both streams, to out.
func (l *Log) Copy(ctx context.Context, out io.Writer, options Options) error {
	if options.LimitBytes > 0 {
		out = &limitWriter{out: out, left: options.LimitBytes}
	}
	d := &decoder{out: out, since: options.Since, timestamps: options.Timestamps}
	var start int64
	var err error
	size := l.current.info.Size()
	if options.TailLines != nil {
		if start, err = l.dir.seekTail(l.current, d, *options.TailLines, math.MaxInt64); err == nil {
			_, err = l.current.file.Seek(start, io.SeekStart)
		}
	}
	if err == nil && options.Follow {
		err = l.follow(ctx, d)
	} else if err == nil {
		// What is written meanwhile is left out, or a tail would have more lines than were asked for.
		_, err = io.Copy(d, io.LimitReader(l.current.text, size-start))
	}
	if errors.Is(err, errLimit) {
		return nil
	}
	return err
}

func (l *Log) follow(ctx context.Context, d *decoder) error {
	changed := wake.New()
	buffer := make([]byte, 32<<10)
	initial := wake.Backoff(minStatusInterval, maxStatusInterval)
	backoff := initial
	statusCheck := time.NewTimer(backoff.Step())
	for exited := false; ; {
		// Watching begins before reading, so that no write falls between the two.
		cancel, _ := l.reader.changes.onLogChange(l.path, changed.Send)
		before := d.consumed
		if err := l.readToEnd(ctx, d, buffer); err != nil || exited {
			cancel()
			return err
		}
		// Only new bytes show that the container runs: an inotify event may be about its next instance, which shares
		// the directory.
		if d.consumed != before {
			backoff = initial
			statusCheck.Reset(backoff.Step())
		}
		select {
		case <-ctx.Done():
		case <-changed:
		case <-statusCheck.C:
			exited = l.exited(ctx)
			statusCheck.Reset(backoff.Step())
		}
		cancel()
		if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

// exited reports whether the container is known not to run. A runtime that cannot answer may be restarting,
// while its containers keep running.
func (l *Log) exited(ctx context.Context) bool {
	reply, err := l.reader.runtime.ContainerStatus(ctx, &rt.ContainerStatusRequest{ContainerId: l.containerID})
	if err != nil {
		return status.Code(err) == codes.NotFound
	}
	return reply.GetStatus().GetState() != rt.ContainerState_CONTAINER_RUNNING
}

// readToEnd decodes all that has been written so far, through any number of rotations.
func (l *Log) readToEnd(ctx context.Context, d *decoder, buffer []byte) error {
	for {
		if _, err := l.drain(d, buffer); err != nil {
			return err
		}
		if began := l.current.start(); !began.IsZero() {
			l.began = began
		}
		// The directory may have been removed and recreated.
		if now, err := openLogDir(l.path); err == nil {
			l.dir.close()
			l.dir = now
		}
		next, err := l.dir.successor(l.current, l.began)
		if next == nil {
			return err
		}
		if err := l.drainRotated(ctx, d, buffer); err != nil {
			next.close()
			return err
		}
		l.current.close()
		l.current = next
		d.nextFile()
	}
}

// drainRotated reads a rotated segment until the runtime has stopped writing it.
func (l *Log) drainRotated(ctx context.Context, d *decoder, buffer []byte) error {
	info, err := l.current.file.Stat()
	if err != nil {
		return err
	}
	if _, err := l.drain(d, buffer); err != nil {
		return err
	}
	for wait := min(flushTime-time.Since(info.ModTime()), flushTime); wait > 0; wait = flushTime {
		if !wake.Sleep(ctx, wait, nil) {
			return ctx.Err()
		}
		if n, err := l.drain(d, buffer); n == 0 || err != nil {
			return err
		}
	}
	return nil
}

func (l *Log) drain(d *decoder, buffer []byte) (int64, error) {
	// The wrapper hides the file's WriteTo, which would allocate a buffer for each call.
	return io.CopyBuffer(d, struct{ io.Reader }{l.current.text}, buffer)
}
