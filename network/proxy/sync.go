package proxy

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

const (
	// checkPeriod is the shortest time between two checks of the rules.
	checkPeriod = 2 * time.Second
	// checkCostFactor stretches that to this multiple of the last check's duration, if checks are slow.
	checkCostFactor              = 20
	minRetryDelay, maxRetryDelay = 100 * time.Millisecond, 10 * time.Second
)

// A flowCleaner is told of frontends after their rules are written, and deletes stale conntrack entries.
type flowCleaner interface {
	Replace(all []service.Frontend)
	Update(changed []service.Frontend, removed []service.Address)
}

// A syncer applies the cluster's changes to the kernel. It has no minimum period: the changes that arrive during one
// sync form the next.
type syncer struct {
	mode            mode
	config          *config.Config
	cluster         *clusterState
	metrics         *metrics
	status          *health.Status
	nodePorts       *health.NodePorts
	flows           flowCleaner
	step            *stepTimer
	removeLeftovers func(context.Context) error
	// freeMemory returns garbage to the system, and must not block.
	freeMemory func()
	onConflict func(service.Conflict)
	// defaultPodCIDRs is nil if the configuration decides how traffic from pods is detected.
	defaultPodCIDRs func(nodeInfo) []netip.Prefix
	// These two read the rules that an earlier run left in the kernel.
	hasBackends        func(ctx context.Context, mode string) (bool, error)
	installedFrontends func(context.Context) []service.Listing
	checkpointFile     string
	// healthRestored opens once the health ports reply from the checkpoint, or there is known to be none.
	healthRestored, firstSync *wake.Latch

	dataplane  service.Dataplane
	settings   service.Settings
	inSync     bool   // the kernel has every change that takeChanges returned
	hasGarbage bool   // a full sync's garbage has not yet been returned to the system
	written    bool   // this run has written rules at least once
	repaired   bool   // the last check found damage
	saved      []byte // the checkpoint as last written
}

// Run syncs until ctx ends. It writes no rule before the first lists have succeeded.
func (s *syncer) Run(ctx context.Context) error {
	defer s.nodePorts.Close()
	if s.waitForCacheSync(ctx); ctx.Err() != nil {
		return nil
	}
	if s.syncWithRetry(ctx); ctx.Err() != nil {
		return nil
	}
	s.firstSync.Open()

	cleanup, check := time.NewTimer(0), time.NewTimer(checkPeriod)
	cleanupBackoff := slowBackoff()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.cluster.changed:
			s.syncWithRetry(ctx)
		case <-cleanup.C:
			err := s.cleanUp(ctx)
			if writes.Report(ctx, kernelWrite(leftoversKind, ""), err); err != nil {
				cleanup.Reset(cleanupBackoff.Step())
			}
		case <-check.C:
			check.Reset(s.check(ctx))
		}
	}
}

// cleanUp removes the rules of kube-proxy and of other modes.
func (s *syncer) cleanUp(ctx context.Context) error {
	s.status.Queued() // changes wait meanwhile, so a hang must fail /livez
	defer s.status.Updated()
	defer s.step.begin()()
	err := s.removeLeftovers(ctx)
	// Until now the old rules could still send new flows to backends that are gone.
	s.flows.Replace(s.cluster.frontends())
	return err
}

// check verifies the rules, rewrites them if they are damaged, and returns the delay until the next check.
func (s *syncer) check(ctx context.Context) time.Duration {
	s.status.Queued() // as in cleanUp
	start := time.Now()
	done := s.step.begin()
	err := s.dataplane.Check(ctx)
	done()
	next := min(max(checkPeriod, checkCostFactor*time.Since(start)), s.config.SyncPeriod(s.mode.name))
	if s.reportOutage(err) {
		err = nil
	}
	// Damage in two checks in a row means that the repair does not last, which is reported as a failing write.
	if err == nil || s.repaired {
		writes.Report(ctx, kernelWrite(repairKind, ""), err)
	} else if ctx.Err() == nil {
		slog.Warn("Service rules are not as they were written; restoring them", "err", err)
	}
	if s.repaired = err != nil; s.repaired && ctx.Err() == nil {
		s.inSync = false
		s.syncWithRetry(ctx)
	} else {
		s.metrics.upToDate()
		s.status.Updated()
		// A full sync allocates several times what it keeps, and an idle process would hold that for minutes. It is
		// freed after the check, since that allocates too when it reads the rules back.
		if s.hasGarbage {
			s.hasGarbage = false
			s.freeMemory()
		}
	}
	s.nodePorts.Retry(ctx)
	return next
}

// syncWithRetry syncs until it succeeds or ctx ends. Changes do not cut the back-off
// short, or a busy cluster would make full syncs fail back to back.
func (s *syncer) syncWithRetry(ctx context.Context) {
	s.status.Queued()
	var reported string
	for backoff := wake.Backoff(minRetryDelay, maxRetryDelay); ; {
		written := s.cluster.local.beginSync()
		err := s.sync(ctx)
		if s.dataplane != nil {
			writes.Report(ctx, kernelWrite(rulesKind, ""), err)
		} else if err.Error() != reported {
			reported = err.Error()
			slog.Info("The proxy half waits for the Node", "why", err)
		}
		if err == nil {
			written()
			s.status.Updated()
		}
		if serving, _ := s.status.Current(); ctx.Err() == nil && (err == nil || !serving) {
			writes.Report(ctx, kernelWrite("proxy's health record", ""), s.saveCheckpoint())
		}
		if err == nil {
			return
		}
		if s.dataplane == nil {
			select {
			case <-ctx.Done():
				return
			case <-s.cluster.changed: // the settings are incomplete, so only a change of the Node can help
			}
		} else if !wake.Sleep(ctx, backoff.Step(), nil) {
			return
		}
	}
}

// sync applies the pending changes. It writes all rules if there are none yet, the settings have changed, or an update
// fails.
func (s *syncer) sync(ctx context.Context) error {
	defer s.step.begin()()
	start := time.Now()
	change, node, triggers := s.cluster.takeChanges()
	for _, problem := range change.Problems {
		slog.Warn("Part of a Service is not served", "service", problem.Service, "err", problem.Err)
	}
	s.metrics.queued(change)
	s.resolveConflicts(ctx, change.Conflicts)
	settings, err := s.config.Settings(s.mode.name, node.ips, node.podCIDRs)
	if s.defaultPodCIDRs != nil {
		settings.Pods.CIDRs = s.defaultPodCIDRs(node)
	}
	// Once there are rules, a Node that loses its addresses does not stop them.
	if err != nil && s.dataplane == nil {
		return err
	} else if err == nil && (s.dataplane == nil || !reflect.DeepEqual(settings, s.settings)) {
		s.dataplane, s.settings, s.inSync = s.mode.open(settings), settings, false
	}

	if s.inSync && len(change.Changed)+len(change.Removed) == 0 {
		return nil
	}
	if s.inSync {
		err := s.reportRefused(s.dataplane.Update(ctx, change.Changed, change.Removed), change.Changed)
		if err == nil {
			s.nodePorts.Update(ctx, change.Changed, change.Removed)
			s.flows.Update(change.Changed, change.Removed)
			s.metrics.synced(s.dataplane, change, false, start, triggers)
			return nil
		}
		if s.inSync = false; ctx.Err() != nil {
			return err
		}
		s.metrics.failed(change, false)
		slog.Warn("Cannot apply a change to Service rules; writing them all", "err", err)
	}

	s.metrics.failingFamily = 0 // until the back end says otherwise
	whole := service.Change{Changed: s.cluster.frontends()}
	if err := s.reportRefused(s.dataplane.Replace(ctx, whole.Changed), whole.Changed); err != nil {
		s.metrics.failed(whole, true)
		return err
	}
	s.inSync, s.hasGarbage, s.written = true, true, true
	s.nodePorts.Replace(ctx, s.settings, whole.Changed)
	s.flows.Replace(whole.Changed)
	s.metrics.synced(s.dataplane, whole, true, start, triggers)
	return nil
}

// resolveConflicts reports new conflicts. Before the first write, the Service that the kernel already serves keeps its
// address.
func (s *syncer) resolveConflicts(ctx context.Context, conflicts []service.Conflict) {
	if len(conflicts) > 0 && !s.written {
		change := s.cluster.restoreHolders(s.installedFrontends(ctx))
		s.metrics.queued(change)
		conflicts = slices.DeleteFunc(append(conflicts, change.Conflicts...), func(c service.Conflict) bool { return !s.cluster.hasConflict(c) })
	}
	for _, conflict := range conflicts {
		slog.Warn("Part of a Service is not served", "service", conflict.Service, "err", conflict.Error())
		s.onConflict(conflict)
	}
}

// reportRefused logs the frontends that a back end left out, which is no failure
// of the rest. It returns any other error.
func (s *syncer) reportRefused(err error, frontends []service.Frontend) error {
	refused, ok := errors.AsType[service.Refused](err)
	if !ok {
		return err
	}
	counted := false
	for _, f := range frontends {
		if why := refused[f.Address]; why != nil {
			counted = counted || s.reportOutage(why)
			slog.Warn("Part of a Service is not served", "service", f.Service, "address", f.String(), "err", why)
		}
	}
	return nil
}

// reportOutage reports whether err is an Outage, and counts it in the metrics. The back end reports the failing write
// itself. The node stays healthy: it serves its primary family, and a restart would not help the other.
func (s *syncer) reportOutage(err error) bool {
	outage, ok := errors.AsType[service.Outage](err)
	if ok {
		s.metrics.outage(outage.Family)
	}
	return ok
}
