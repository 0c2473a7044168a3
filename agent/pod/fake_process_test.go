package pod

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	grpcstatus "google.golang.org/grpc/status"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"keelson/cri"
	"keelson/cri/spec"
	"keelson/internal/wake"
	"keelson/probes"
)

// sharedMetrics serves all agents, since a set costs as much to make as a pod to start.
var sharedMetrics = NewMetrics(prometheus.NewRegistry())

// A process is one run of the agent: the real pool, watcher and probes, and their way
// to the world. Once it has crashed, nothing that it asks for is done.
type process struct {
	*world
	boot     int
	launched time.Time
	workers  *Pool
	probes   *probes.Scheduler
	ctx      context.Context
	cancel   context.CancelFunc
	parts    sync.WaitGroup
	dead     chan struct{}

	// The world's lock guards the rest.
	crashed bool
	stream  *fakeStream
	// changed queues the names of the pods that its watch has yet to tell of.
	changed    []string
	apiChanged wake.Signal
	// knows holds the pods whose spec it has worked from.
	knows map[types.UID]bool
	// tracked holds the pods whose objects it follows, and the containers whose logs it rotates.
	tracked map[string]bool
	// followers are told of each change to the ConfigMap and the Secret.
	followers map[types.UID]func()
}

func (w *world) launch(ctx context.Context) *process {
	p := &process{world: w, dead: make(chan struct{}), apiChanged: wake.New(), knows: map[types.UID]bool{}, tracked: map[string]bool{}}
	p.launched, p.followers = time.Now(), map[types.UID]func(){}
	runtime, events := fakeRuntime{process: p}, &record.FakeRecorder{}
	p.ctx, p.cancel = context.WithCancel(ctx)
	p.probes = probes.New(runtime, events)
	p.workers = NewPool()
	deps := Dependencies{
		Manifests: idle{},
		Settings: Settings{
			RuntimeName: "fake", CallTimeout: callTimeout, MaxRestartBackOff: 5 * time.Minute, LogLinksDir: w.root + "/links",
			Spec: spec.Node{RootDir: w.root, PodLogsDir: w.root + "/logs"}, Checkpoints: idle{},
		},
		Runtime: runtime, Cluster: fakeAPI{p}, Volumes: fakeVolumes{p}, Cgroups: fakeCgroups{p}, Resources: fakeDevices{p},
		PluginAbsent: func(*v1.Pod) (string, string) { return "", "" },
		Images:       fakeImages{p}, Objects: fakeObjects{p}, Logs: fakeLogs{p}, SocketHook: fakeHook{w},
		Probes: p.probes, Events: events, Metrics: sharedMetrics, Node: fakeNode{world: w}, UserNamespaces: idle{},
	}
	w.do(func() {
		w.agent, w.pool, p.boot = p, p.workers, w.boots
		w.record(entry{what: "THE AGENT STARTS"})
	})
	p.parts.Go(func() { _ = p.workers.Run(p.ctx, deps) })
	p.parts.Go(func() { _ = p.probes.Run(p.ctx) })
	p.parts.Go(func() { _ = cri.NewWatcher(runtime, nil, p.workers).Run(p.ctx) })
	p.workers.SetStatic(nil)
	return p
}

// crash needs the world's lock.
func (p *process) crash() {
	if !p.crashed {
		p.record(entry{what: "THE AGENT CRASHES"})
		p.crashed = true
		close(p.dead)
		p.cancel()
	}
}

// end stops the process, unless it has crashed, and waits for its goroutines.
func (p *process) end() {
	p.cancel()
	p.parts.Wait()
	p.do(func() { p.agent, p.pool = nil, nil })
}

// cut returns the error of a call that its caller no longer waits for. It needs the world's lock.
func (p *process) cut(ctx context.Context) error {
	if p.crashed {
		return errInjected
	}
	return grpcstatus.FromContextError(ctx.Err()).Err()
}

func (p *process) sleep(ctx context.Context, pause time.Duration, until <-chan struct{}) {
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-until:
	case <-ctx.Done():
	case <-p.dead:
	}
}

// watchAPI lists the pods after a pause, and then tells of their changes. A watch that
// lags skips versions, as one does that has had to list again.
func (p *process) watchAPI(pause time.Duration) {
	p.parts.Go(func() {
		p.do(func() { p.pending++ })
		p.sleep(p.ctx, pause, nil)
		p.do(func() { p.pending-- })
		seen := map[string]*v1.Pod{}
		tell := func(name string, pod *v1.Pod) {
			if pod != seen[name] {
				p.workers.APIChanged(seen[name], pod)
				seen[name] = pod
			}
		}
		p.do(func() {
			for name, pod := range p.pods {
				tell(name, pod)
			}
			p.workers.APISynced()
		})
		for {
			select {
			case <-p.ctx.Done():
				return
			case <-p.apiChanged:
			}
			var lag time.Duration
			p.do(func() {
				if p.faultRate == 0 {
					return
				}
				if dice := p.dice("watch", ""); dice.Float64() < p.faultRate {
					lag = upTo(dice, 5*time.Second)
					p.record(entry{what: "the API's watch LAGS", outcome: lag.String()})
				}
			})
			if lag > 0 {
				p.do(func() { p.pending++ })
				p.sleep(p.ctx, lag, nil)
				p.do(func() { p.pending-- })
			}
			sent := map[string]*v1.Pod{}
			p.do(func() {
				for _, name := range p.changed {
					sent[name] = p.pods[name]
				}
				p.changed = nil
			})
			p.travel(p.ctx)
			p.do(func() {
				for _, name := range slices.Sorted(maps.Keys(sent)) {
					tell(name, sent[name])
				}
			})
		}
	})
}
