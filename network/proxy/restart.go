package proxy

import (
	"bytes"
	"context"
	"encoding/json"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"keelson/internal/atomicfile"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

// answersFile is under /run, so that it ends with the rules, at a reboot.
const answersFile = "/run/keelson/proxy-health.json"

// answers are what the health ports said last. The kernel holds the rules, and none of this.
type answers struct {
	Mode string `json:"mode"`
	// Healthy is false if the rules had fallen behind.
	Healthy           bool           `json:"healthy"`
	NodeEligible      bool           `json:"nodeEligible"`
	NodePortAddresses []netip.Prefix `json:"nodePortAddresses"`
	Checks            []health.Check `json:"checks"`
	// Claimants say which Service was first on an address, where the rules do not.
	Claimants []service.Claimant `json:"claimants,omitempty"`
}

// saveAnswers writes the file if its text would change. A failure is made up for at the next call.
func (s *syncer) saveAnswers() error {
	a := answers{Mode: s.mode.name, NodePortAddresses: s.settings.NodePortAddresses, Checks: s.nodePorts.Checks(), Claimants: s.cluster.order()}
	a.Healthy, a.NodeEligible = s.status.Now()
	text, err := json.Marshal(a)
	if err != nil || bytes.Equal(text, s.saved) {
		return err
	}
	if err = os.MkdirAll(filepath.Dir(s.answersFile), 0o700); err == nil {
		err = atomicfile.Write(s.answersFile, text, 0o600)
	}
	if s.saved = text; err != nil {
		s.saved = nil
		_ = os.Remove(s.answersFile) // no answers are better than old ones
	}
	return err
}

// awaitCluster returns once the cluster is known. Until then the health ports answer as
// they did before a restart, for as long as the kernel has the rules of that run.
func (s *syncer) awaitCluster(ctx context.Context) {
	var last answers
	text, err := os.ReadFile(s.answersFile)
	usable := err == nil && json.Unmarshal(text, &last) == nil && last.Healthy
	s.cluster.resume(last.Claimants)
	for first := true; ; first = false {
		var again <-chan time.Time
		if usable {
			start := time.Now()
			// A look that fails says nothing of the rules.
			if serving, err := s.serves(ctx, last.Mode); err == nil {
				s.answerAs(ctx, last, serving)
			} else if first {
				slog.Warn("Cannot tell whether the last run's Service rules are in place", "err", err)
			}
			again = time.After(min(max(checkEvery, 5*checkShare*time.Since(start)), s.config.SyncPeriod(s.mode.name)))
		}
		if first {
			close(s.restored)
		}
		select {
		case <-ctx.Done():
			return
		case <-s.cluster.synced:
			return
		case <-again:
		}
	}
}

func (s *syncer) answerAs(ctx context.Context, last answers, serving bool) {
	if !serving {
		last = answers{}
	}
	s.status.Restore(serving, last.NodeEligible)
	var frontends []service.Frontend
	for _, check := range last.Checks {
		frontends = append(frontends, check.Frontend())
	}
	s.nodePorts.Replace(ctx, service.Settings{NodePortAddresses: last.NodePortAddresses}, frontends)
}
