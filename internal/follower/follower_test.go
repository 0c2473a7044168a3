package follower

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"keelson/internal/version"
)

// A balancer leads the connection in use to the first of its API servers, and new ones to each in turn.
type balancer struct {
	mu          sync.Mutex
	releases    []version.Release
	connections int
}

func (b *balancer) set(releases ...version.Release) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.releases, b.connections = releases, 0
}

func (b *balancer) Version(_ context.Context, newConnection bool) (version.Kubernetes, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.releases) == 0 {
		return version.Kubernetes{}, errors.New("connection refused")
	}
	if !newConnection {
		return b.releases[0].Tested(), nil
	}
	b.connections++
	return b.releases[b.connections%len(b.releases)].Tested(), nil
}

func restored(t *testing.T, dir string) version.Release {
	t.Helper()
	current := version.NewCurrent(version.Oldest)
	if err := Restore(dir, current); err != nil {
		t.Fatal(err)
	}
	return current.Release()
}

func TestTheOldestAPIServerIsFollowedAndRemembered(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		server, current := &balancer{}, version.NewCurrent(version.Oldest)
		go func() { _ = New(server, current, dir).Run(t.Context()) }()
		for _, step := range []struct {
			what    string
			servers []version.Release
			want    version.Release
			samples int
		}{
			{"no answer yet", nil, 34, 0},
			{"the first answer", []version.Release{35}, 35, samples},
			{"nothing new", []version.Release{35}, 35, 0},
			{"an upgrade is under way", []version.Release{36, 36, 35}, 35, -1},
			{"the upgrade has ended", []version.Release{36, 36, 36}, 36, samples},
			{"an outage", nil, 36, 0},
			{"a rollback", []version.Release{35, 36}, 35, 0},
		} {
			server.set(step.servers...)
			time.Sleep(2 * interval)
			synctest.Wait()
			if current.Release() != step.want || restored(t, dir) != step.want || step.samples >= 0 && server.connections != step.samples {
				t.Errorf("%s: behaves as %s, remembers %s, and made %d connections", step.what, current.Release(), restored(t, dir), server.connections)
			}
		}
	})
}

func TestEnsureAsksUntilTheFirstAnswer(t *testing.T) {
	server, current := &balancer{}, version.NewCurrent(version.Oldest)
	f := New(server, current, "")
	for _, step := range []struct {
		servers []version.Release
		want    version.Release
	}{{nil, 34}, {[]version.Release{36}, 36}, {[]version.Release{37}, 36}} {
		server.set(step.servers...)
		if f.Ensure(t.Context()); current.Release() != step.want {
			t.Errorf("under %v: got %s, want %s", step.servers, current.Release(), step.want)
		}
	}
}

func TestADamagedFileIsNamedAndReplaced(t *testing.T) {
	dir, current := t.TempDir(), version.NewCurrent(version.Oldest)
	if err := os.WriteFile(fileIn(dir), []byte("\x00\x00"), 0o644); err != nil {
		t.Fatal(err)
	}
	if err := Restore(dir, current); err == nil || !strings.Contains(err.Error(), fileIn(dir)) {
		t.Errorf("got %v", err)
	}
	New(&balancer{releases: []version.Release{37}}, current, dir).Ensure(t.Context())
	if got := restored(t, dir); got != 37 {
		t.Errorf("remembers %s", got)
	}
}
