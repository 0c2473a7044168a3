package proxy

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"keelson/internal/writes"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

const (
	// checkEvery is the time between checks of the rules while they are cheap.
	checkEvery = 2 * time.Second
	// checkShare keeps dear checks to one part in so many of the time.
	checkShare            = 20
	firstRetry, lastRetry = 100 * time.Millisecond, 10 * time.Second
)

// A flowCleaner hears of frontends once their rules are in place.
type flowCleaner interface {
	Replace(all []service.Frontend)
	Update(changed []service.Frontend, removed []service.Address)
}

// A syncer carries changes from the cluster to the kernel. It waits for nothing:
// what arrives while one change is being applied makes up the next.
type syncer struct {
	mode            mode
	config          *config.Config
	cluster         *cluster
	metrics         *metrics
	status          *health.Status
	nodePorts       *health.NodePorts
	flows           flowCleaner
	work            *progress
	onFirstSync     func()
	removeLeftovers func(context.Context) error
	// freeMemory returns garbage to the system, and must not block.
	freeMemory func()
	onConflict func(service.Conflict)
	// usualPodCIDRs is nil if the configuration says how pods are told.
	usualPodCIDRs func(nodeFacts) []netip.Prefix
	// serves and installed read what an earlier run left in the kernel.
	serves      func(ctx context.Context, mode string) (bool, error)
	installed   func(context.Context) []service.Listing
	answersFile string
	// restored is closed once the health ports have the last run's answers, or are known to have none.
	restored chan struct{}

	dataplane service.Dataplane
	settings  service.Settings
	inStep    bool   // the kernel has all that was taken from the cluster
	littered  bool   // the garbage of a full sync has yet to be returned
	written   bool   // the kernel has had this run's rules
	repaired  bool   // the last check found damage
	saved     []byte // the text of answersFile
}

// Run syncs until ctx ends. It touches nothing before the cluster is known.
func (s *syncer) Run(ctx context.Context) error {
	defer s.nodePorts.Close()
	if s.awaitCluster(ctx); ctx.Err() != nil {
		return nil
	}
	if s.syncUntilDone(ctx); ctx.Err() != nil {
		return nil
	}
	s.onFirstSync()

	tidy, check := time.NewTimer(0), time.NewTimer(checkEvery)
	tidyPauses := slowRetries()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-s.cluster.changed:
			s.syncUntilDone(ctx)
		case <-tidy.C:
			err := s.tidy(ctx)
			if writes.Report(ctx, toKernel(leftoversKind, ""), err); err != nil {
				tidy.Reset(tidyPauses.Step())
			}
		case <-check.C:
			check.Reset(s.check(ctx))
		}
	}
}

func (s *syncer) tidy(ctx context.Context) error {
	s.status.Queued() // no change is applied meanwhile, so a hang must show
	defer s.status.Updated()
	defer s.work.begin()()
	err := s.removeLeftovers(ctx)
	// Until now the old rules could still send new flows to backends that are gone.
	s.flows.Replace(s.cluster.all())
	return err
}

// check repairs the rules if they need it, and returns when to look again.
func (s *syncer) check(ctx context.Context) time.Duration {
	s.status.Queued() // as in tidy
	start := time.Now()
	done := s.work.begin()
	err := s.dataplane.Check(ctx)
	done()
	next := min(max(checkEvery, checkShare*time.Since(start)), s.config.SyncPeriod(s.mode.name))
	if s.reportOutage(err) {
		err = nil
	}
	// Damage at one check after another means that the repair does not hold.
	if err == nil || s.repaired {
		writes.Report(ctx, toKernel(repairKind, ""), err)
	} else if ctx.Err() == nil {
		slog.Warn("Service rules are not as they were written; restoring them", "err", err)
	}
	if s.repaired = err != nil; s.repaired && ctx.Err() == nil {
		s.inStep = false
		s.syncUntilDone(ctx)
	} else {
		s.metrics.upToDate()
		s.status.Updated()
		// Not sooner, since this check has read all the rules back. A full sync takes
		// several times what is kept, and an idle process would hold that for minutes.
		if s.littered {
			s.littered = false
			s.freeMemory()
		}
	}
	s.nodePorts.Retry(ctx)
	return next
}

func (s *syncer) syncUntilDone(ctx context.Context) {
	s.status.Queued()
	var reported string
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		err := s.sync(ctx)
		if s.dataplane != nil {
			writes.Report(ctx, toKernel(rulesKind, ""), err)
		} else if err.Error() != reported {
			reported = err.Error()
			slog.Info("The proxy half waits for the Node", "why", err)
		}
		if err == nil {
			s.status.Updated()
		}
		if serving, _ := s.status.Now(); ctx.Err() == nil && (err == nil || !serving) {
			writes.Report(ctx, toKernel("proxy's health record", ""), s.saveAnswers())
		}
		if err == nil {
			return
		}
		changed, retry := s.cluster.changed, time.After(pause)
		if s.dataplane == nil {
			retry, pause = nil, firstRetry // only a change of the Node can help
		} else {
			changed = nil // or a busy cluster would keep full syncs failing back to back
		}
		select {
		case <-ctx.Done():
			return
		case <-changed:
		case <-retry:
		}
	}
}

func (s *syncer) sync(ctx context.Context) error {
	defer s.work.begin()()
	start := time.Now()
	change, node, triggers := s.cluster.take()
	for _, problem := range change.Problems {
		slog.Warn("Part of a Service is not served", "service", problem.Service, "err", problem.Err)
	}
	s.metrics.queued(change)
	s.settleConflicts(ctx, change.Conflicts)
	settings, err := s.config.Settings(s.mode.name, node.ips, node.podCIDRs)
	if s.usualPodCIDRs != nil {
		settings.Pods.CIDRs = s.usualPodCIDRs(node)
	}
	// Once there are rules, a Node that loses its addresses does not stop them.
	if err != nil && s.dataplane == nil {
		return err
	} else if err == nil && (s.dataplane == nil || !reflect.DeepEqual(settings, s.settings)) {
		s.dataplane, s.settings, s.inStep = s.mode.open(settings), settings, false
	}

	if s.inStep && len(change.Changed)+len(change.Removed) == 0 {
		return nil
	}
	if s.inStep {
		err := s.reportRefused(s.dataplane.Update(ctx, change.Changed, change.Removed), change.Changed)
		if err == nil {
			s.nodePorts.Update(ctx, change.Changed, change.Removed)
			s.flows.Update(change.Changed, change.Removed)
			s.metrics.iptables.observe(s.dataplane)
			s.metrics.synced(change, false, start, triggers)
			return nil
		}
		if s.inStep = false; ctx.Err() != nil {
			return err
		}
		s.metrics.failed(change, false)
		slog.Warn("Cannot apply a change to Service rules; writing them all", "err", err)
	}

	s.metrics.down = 0 // until the back end says otherwise
	whole := service.Change{Changed: s.cluster.all()}
	if err := s.reportRefused(s.dataplane.Replace(ctx, whole.Changed), whole.Changed); err != nil {
		s.metrics.failed(whole, true)
		return err
	}
	s.inStep, s.littered, s.written = true, true, true
	s.nodePorts.Replace(ctx, s.settings, whole.Changed)
	s.flows.Replace(whole.Changed)
	s.metrics.iptables.observe(s.dataplane)
	s.metrics.synced(whole, true, start, triggers)
	return nil
}

// settleConflicts reports new conflicts. Before the first rules are written, it lets those in the kernel decide them.
func (s *syncer) settleConflicts(ctx context.Context, conflicts []service.Conflict) {
	if len(conflicts) > 0 && !s.written {
		change := s.cluster.recall(s.installed(ctx))
		s.metrics.queued(change)
		conflicts = slices.DeleteFunc(append(conflicts, change.Conflicts...), func(c service.Conflict) bool { return !s.cluster.conflictLasts(c) })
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

// reportOutage counts an error as a family's failure if it is one. The back end reports the write.
// The node stays healthy: it serves its primary family, and a restart would not cure the other.
func (s *syncer) reportOutage(err error) bool {
	outage, ok := errors.AsType[service.Outage](err)
	if !ok {
		return false
	}
	s.metrics.outage(outage.Family)
	return true
}
