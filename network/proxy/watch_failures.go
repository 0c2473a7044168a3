package proxy

import (
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// watchFailures logs one line for each streak of list or watch failures of one kind.
type watchFailures struct {
	server string

	mu      sync.Mutex
	streaks map[string]streak
}

// A streak is a series of failures that are at most a minute apart.
type streak struct {
	first, last time.Time
	logged      bool
}

func (w *watchFailures) of(resource string) func(error) {
	return func(err error) {
		switch {
		case apierrors.IsForbidden(err):
			// An API server that has just started refuses everyone until it has read its roles.
			if w.shouldLog(resource, 5*time.Second) {
				slog.Error("The proxy half may not list and watch "+resource+", so Services are not kept up to date. On the node's own identity, "+
					"run: kubectl apply -f deploy/node-rbac.yaml. Otherwise bind its user to the ClusterRole system:node-proxier", "err", err)
			}
		case apierrors.IsUnauthorized(err):
			if w.shouldLog("credentials", 0) {
				slog.Error("The API server does not accept the proxy half's credentials", "server", w.server, "err", err)
			}
		case w.shouldLog("connection", 0):
			slog.Info("The proxy half waits for the API server; Service rules stay as they are", "server", w.server, "err", err)
		}
	}
}

// shouldLog records a failure. It returns true once for each streak, when that has lasted for the given time.
func (w *watchFailures) shouldLog(kind string, after time.Duration) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	now, s := time.Now(), w.streaks[kind]
	if now.Sub(s.last) > time.Minute {
		s = streak{first: now}
	}
	due := !s.logged && now.Sub(s.first) >= after
	w.streaks[kind] = streak{s.first, now, s.logged || due}
	return due
}
