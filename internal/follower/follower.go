// Package follower keeps the release that Keelson behaves as in step with the API server's, and remembers it for a
// start at which no API server answers.
package follower

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/version"
	"keelson/internal/wake"
)

const (
	// interval is long, and jittered, so that the nodes of a cluster do not all take their samples at once.
	interval = time.Minute
	timeout  = 5 * time.Second
	// samples is how many new connections must show a newer version before it is followed. While a control plane is
	// being upgraded, a load balancer leads to old API servers as well.
	samples = 8
)

// A Server is the API server.
type Server interface {
	// Version asks on the connection that is in use, or else on one of its own.
	Version(ctx context.Context, newConnection bool) (version.Kubernetes, error)
}

// A Follower sets a version.Current from the API server.
type Follower struct {
	server  Server
	current *version.Current
	// file is empty if nothing is to be remembered.
	file string

	// mu makes callers of Ensure wait for a check that is under way.
	mu sync.Mutex
	// last is the API server's version at the last check that it answered.
	last  version.Kubernetes
	saved bool
}

// New returns a follower that saves the API server's version in rootDir, unless that is empty.
func New(server Server, current *version.Current, rootDir string) *Follower {
	f := &Follower{server: server, current: current}
	if rootDir != "" {
		f.file = fileIn(rootDir)
	}
	return f
}

// Run checks the API server's version until ctx ends.
func (f *Follower) Run(ctx context.Context) error {
	for backoff := wake.Backoff(time.Second, interval); ; {
		f.mu.Lock()
		err := f.check(ctx)
		f.mu.Unlock()
		delay := wait.Jitter(interval*9/10, 0.2)
		if err != nil {
			slog.Debug("Cannot read the API server's version", "err", err)
			delay = wait.Jitter(backoff.Step(), 0.2)
		} else {
			backoff = wake.Backoff(time.Second, interval)
		}
		if !wake.Sleep(ctx, delay, nil) {
			return nil
		}
	}
}

// Ensure asks the API server now, unless it has answered since the start. It is for work that has just reached the
// API server, and that should not begin as an older release. A nil Follower does nothing.
func (f *Follower) Ensure(ctx context.Context) {
	if f == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.last == (version.Kubernetes{}) {
		_ = f.check(ctx) // Run tries again.
	}
}

func (f *Follower) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	server, err := f.server.Version(ctx, false)
	if err != nil {
		return err
	}
	before := f.current.Version()
	if version.Under(server, f.current.Pinned()).Compare(before) > 0 {
		if server, err = f.oldest(ctx, server); err != nil {
			return err
		}
	}
	if server != f.last {
		f.warn(server)
		f.last, f.saved = server, false
	}
	// Saved first, so that a node never reports a release that it would forget.
	if !f.saved && f.file != "" {
		if err := save(f.file, server); err != nil {
			slog.Warn("The release will not be known after a start with no API server", "err", err)
		} else {
			f.saved = true
		}
	}
	if f.current.Follow(server); f.current.Version() != before {
		slog.Info("Following the control plane", "apiServer", server, "from", before, "to", f.current.Version())
	}
	return nil
}

// oldest returns the oldest of first and the versions that new connections lead to.
func (f *Follower) oldest(ctx context.Context, first version.Kubernetes) (version.Kubernetes, error) {
	seen := make([]version.Kubernetes, samples)
	group, ctx := errgroup.WithContext(ctx)
	for i := range seen {
		group.Go(func() (err error) {
			seen[i], err = f.server.Version(ctx, true)
			return err
		})
	}
	err := group.Wait()
	return slices.MinFunc(append(seen, first), version.Kubernetes.Compare), err
}

func (f *Follower) warn(server version.Kubernetes) {
	pinned := f.current.Pinned()
	switch own := version.Under(server, pinned).Release; {
	case server.Release < own:
		slog.Warn("The API server is older than any release that Keelson serves", "apiServer", server, "oldest", version.Oldest)
	case server.Release < pinned:
		slog.Warn("The pinned release is newer than the API server, so it does not apply yet", "apiServer", server, "pinned", pinned)
	case server.Release > own+version.MaxSkew:
		slog.Warn("The API server is too far ahead of this node: upgrade Keelson, or raise the pinned release", "apiServer", server, "release", own)
	}
}
