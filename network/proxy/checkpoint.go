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

// checkpointPath is under /run, so that a reboot removes it together with the rules.
const checkpointPath = "/run/keelson/proxy-health.json"

// A checkpoint is what a restarted proxy cannot read back from the kernel: the replies of the health ports, and the
// order of competing Services.
type checkpoint struct {
	Mode string `json:"mode"`
	// Healthy is false if the rules had fallen behind.
	Healthy           bool           `json:"healthy"`
	NodeEligible      bool           `json:"nodeEligible"`
	NodePortAddresses []netip.Prefix `json:"nodePortAddresses"`
	Checks            []health.Check `json:"checks"`
	// Claimants say which Service was first on an address, where the rules do not.
	Claimants []service.Claimant `json:"claimants,omitempty"`
}

// saveCheckpoint writes the file if its content would change. After a failure, the next call writes it again.
func (s *syncer) saveCheckpoint() error {
	current := checkpoint{Mode: s.mode.name, NodePortAddresses: s.settings.NodePortAddresses, Checks: s.nodePorts.Checks(), Claimants: queryModel(s.cluster, (*service.Model).Order)}
	current.Healthy, current.NodeEligible = s.status.Current()
	text, err := json.Marshal(current)
	if err != nil || bytes.Equal(text, s.saved) {
		return err
	}
	if err = os.MkdirAll(filepath.Dir(s.checkpointFile), 0o700); err == nil {
		err = atomicfile.Write(s.checkpointFile, text, 0o600)
	}
	if s.saved = text; err != nil {
		s.saved = nil
		_ = os.Remove(s.checkpointFile) // a stale checkpoint is worse than none
	}
	return err
}

// waitForCacheSync returns once the first lists have succeeded. Until then, the health ports reply from the checkpoint,
// as long as the last run's rules are still in the kernel.
func (s *syncer) waitForCacheSync(ctx context.Context) {
	var last checkpoint
	text, err := os.ReadFile(s.checkpointFile)
	usable := err == nil && json.Unmarshal(text, &last) == nil && last.Healthy
	s.cluster.restoreOrder(last.Claimants)
	for first := true; ; first = false {
		var recheck <-chan time.Time
		if usable {
			start := time.Now()
			// If the rules cannot be read, the replies stay as they are.
			if serving, err := s.hasBackends(ctx, last.Mode); err == nil && serving {
				s.status.Restore(true, last.NodeEligible)
				s.nodePorts.Restore(ctx, last.NodePortAddresses, last.Checks)
			} else if err == nil {
				s.status.Restore(false, false)
				s.nodePorts.Restore(ctx, nil, nil)
			} else if first {
				slog.Warn("Cannot tell whether the last run's Service rules are in place", "err", err)
			}
			recheck = time.After(min(max(checkPeriod, 5*checkCostFactor*time.Since(start)), s.config.SyncPeriod(s.mode.name)))
		}
		s.healthRestored.Open()
		select {
		case <-ctx.Done():
			return
		case <-s.cluster.synced.Done():
			return
		case <-recheck:
		}
	}
}
