package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/ipfamily"
	"keelson/internal/wake"
	"keelson/internal/writes"
	"keelson/internal/xtables"
	"keelson/network/proxy/config"
	"keelson/network/proxy/health"
	"keelson/network/proxy/service"
)

// A fakeKernel is a back end that keeps its frontends in a map.
type fakeKernel struct {
	service.Dataplane // the syncer needs none of the other methods

	mu sync.Mutex
	kernelState
}

type kernelState struct {
	frontends                      map[service.Address]string
	settings                       service.Settings
	replaces                       int
	broken, updatesBroken, flushed bool
	hung                           bool
	outage                         error // refuses the IPv6 frontends
	freed                          int
	flowsCheckedAfter              []int // how many removals of leftovers came before each look at all flows
	refuses                        string
	cleanedUpWith                  []int // how many frontends there were at each removal of leftovers
}

// with runs f once the syncer has nothing more to do at this instant.
func (k *fakeKernel) with(f func(*kernelState)) {
	synctest.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	f(&k.kernelState)
}

func (k *fakeKernel) Replace(_ context.Context, all []service.Frontend) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.broken {
		return errors.New("broken")
	}
	k.frontends, k.flushed = map[service.Address]string{}, false
	k.replaces++
	return k.install(all)
}

func (k *fakeKernel) Update(_ context.Context, changed []service.Frontend, removed []service.Address) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.broken || k.updatesBroken {
		return errors.New("broken")
	}
	for _, address := range removed {
		delete(k.frontends, address)
	}
	return k.install(changed)
}

func (k *fakeKernel) install(frontends []service.Frontend) (err error) {
	for _, f := range frontends {
		if f.Service == k.refuses {
			err = service.Refused{f.Address: errors.New("no such module")}
		} else if k.outage != nil && f.Family() == ipfamily.IPv6 {
			err = service.Refused{f.Address: k.outage}
		} else {
			k.frontends[f.Address] = f.Service
		}
	}
	return err
}

func (k *fakeKernel) Check(ctx context.Context) error {
	k.mu.Lock()
	hung, flushed, outage := k.hung, k.flushed, k.outage
	k.mu.Unlock()
	if hung {
		<-ctx.Done()
	}
	if flushed {
		return errors.New("flushed")
	}
	return outage
}

type fakeFlows struct{ kernel *fakeKernel }

func (f fakeFlows) Replace([]service.Frontend) {
	f.kernel.mu.Lock()
	defer f.kernel.mu.Unlock()
	f.kernel.flowsCheckedAfter = append(f.kernel.flowsCheckedAfter, len(f.kernel.cleanedUpWith))
}

func (fakeFlows) Update([]service.Frontend, []service.Address) {}

func (k *fakeKernel) has(t *testing.T, replaces int, services ...string) {
	t.Helper()
	var got []string
	var gotReplaces int
	k.with(func(s *kernelState) {
		for _, name := range s.frontends {
			got = append(got, strings.TrimPrefix(name, "shop/"))
		}
		gotReplaces = s.replaces
	})
	if slices.Sort(got); !slices.Equal(got, services) || gotReplaces != replaces {
		t.Errorf("the kernel has %v after %d replaces, want %v after %d", got, gotReplaces, services, replaces)
	}
}

// withSyncer runs a test against a syncer whose cluster has one Service, "a", and has not synced.
func withSyncer(t *testing.T, flags []string, test func(*testing.T, *clusterState, *fakeKernel, *logBuffer)) {
	log := captureLog(t)
	synctest.Test(t, func(t *testing.T) {
		command, err := config.Parse(flags)
		must(t, err)
		kernel, status, metrics := &fakeKernel{}, health.NewStatus(time.Minute), newMetrics("iptables")
		c := newClusterState(Options{NodeName: "here"}, command.Config, "iptables", status, metrics)
		s := &syncer{
			step: &stepTimer{}, checkpointFile: filepath.Join(t.TempDir(), "answers"), healthRestored: wake.NewLatch(),
			mode: mode{name: "iptables", open: func(settings service.Settings) service.Dataplane {
				kernel.mu.Lock()
				defer kernel.mu.Unlock()
				kernel.settings = settings
				return kernel
			}},
			config: command.Config, cluster: c, metrics: metrics, status: status,
			nodePorts: health.NewNodePorts(status), flows: fakeFlows{kernel}, firstSync: wake.NewLatch(),
			freeMemory: func() {
				kernel.mu.Lock()
				defer kernel.mu.Unlock()
				kernel.freed++
			},
			removeLeftovers: func(context.Context) error {
				kernel.mu.Lock()
				defer kernel.mu.Unlock()
				kernel.cleanedUpWith = append(kernel.cleanedUpWith, len(kernel.frontends))
				return nil
			},
		}
		go func() { _ = s.Run(writes.With(t.Context(), writes.New())) }()
		c.onService(nil, plainService("a", "10.96.0.1"))
		test(t, c, kernel, log)
	})
}

func plainService(name, ip string) *v1.Service {
	return &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name},
		Spec:       v1.ServiceSpec{ClusterIP: ip, Ports: []v1.ServicePort{{Port: 80}}},
	}
}

func TestNothingIsWrittenBeforeTheClusterIsKnownAndNothingWaitsAfter(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		time.Sleep(time.Hour)
		kernel.has(t, 0)
		c.synced.Open()
		kernel.has(t, 1, "a")
		c.onService(nil, plainService("b", "10.96.0.2"))
		kernel.has(t, 1, "a", "b")
		c.onService(plainService("a", "10.96.0.1"), nil)
		kernel.has(t, 1, "b")
		time.Sleep(time.Hour)
		kernel.has(t, 1, "b")
	})
}

func TestLeftoversGoOnlyOnceTheRulesAreInPlace(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		kernel.with(func(s *kernelState) { s.broken = true })
		c.synced.Open()
		time.Sleep(time.Minute)
		kernel.with(func(s *kernelState) { s.broken = false })
		time.Sleep(time.Hour)
		kernel.with(func(s *kernelState) {
			if !slices.Equal(s.cleanedUpWith, []int{1}) {
				t.Errorf("leftovers were removed with %v frontends in place, want once, with 1", s.cleanedUpWith)
			}
		})
	})
}

func TestAFailedUpdateOrAFlushLeadsToAReplace(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		c.synced.Open()
		kernel.with(func(s *kernelState) { s.updatesBroken = true })
		c.onService(nil, plainService("b", "10.96.0.2"))
		kernel.has(t, 2, "a", "b")
		kernel.with(func(s *kernelState) { s.frontends, s.flushed = nil, true })
		time.Sleep(checkPeriod)
		kernel.has(t, 3, "a", "b")
	})
}

func TestLastingFailureIsLoggedOnceAndFailsLivez(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, log *logBuffer) {
		livezAfter := func(d time.Duration, want int) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if got := c.status.Livez(httptest.NewRecorder()); got != want {
				t.Errorf("/livez gave %d, want %d", got, want)
			}
		}
		c.synced.Open()
		kernel.with(func(s *kernelState) { s.broken = true })
		c.onService(nil, plainService("b", "10.96.0.2"))
		livezAfter(59*time.Second, http.StatusOK)
		livezAfter(2*time.Second, http.StatusServiceUnavailable)
		kernel.with(func(s *kernelState) { s.broken = false })
		livezAfter(maxRetryDelay, http.StatusOK)
		kernel.has(t, 2, "a", "b")
		if lines := strings.Count(log.String(), "keeps failing"); lines != 1 {
			t.Errorf("%d lines about it, want 1", lines)
		}
	})
}

func TestARefusedServiceIsReportedAndBlocksNoOther(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, log *logBuffer) {
		kernel.with(func(s *kernelState) { s.refuses = "shop/a" })
		c.synced.Open()
		kernel.has(t, 1)
		c.onService(nil, plainService("b", "10.96.0.2"))
		kernel.has(t, 1, "b")
		if want := `service=shop/a address=10.96.0.1:80/tcp err="no such module"`; !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %s", want)
		}
	})
}

func TestSettingsFollowTheNode(t *testing.T) {
	withSyncer(t, []string{"--detect-local-mode=NodeCIDR"}, func(t *testing.T, c *clusterState, kernel *fakeKernel, log *logBuffer) {
		c.synced.Open()
		kernel.has(t, 0)
		if !strings.Contains(log.String(), "the Node has no pod CIDR") {
			t.Error("the log does not say what is missing")
		}
		for i, cidr := range []string{"10.1.0.0/24", "10.2.0.0/24"} {
			c.onNode(nil, &v1.Node{Spec: v1.NodeSpec{PodCIDRs: []string{cidr}}})
			kernel.has(t, i+1, "a")
			kernel.with(func(s *kernelState) {
				if !slices.Equal(s.settings.Pods.CIDRs, []netip.Prefix{netip.MustParsePrefix(cidr)}) {
					t.Errorf("pods are told by %v, want %s", s.settings.Pods, cidr)
				}
			})
		}
	})
}

func TestFlowsAreCheckedAgainOnceLeftoversAreGone(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		c.synced.Open()
		time.Sleep(time.Minute)
		kernel.with(func(s *kernelState) {
			if !slices.Equal(s.flowsCheckedAfter, []int{0, 1}) {
				t.Errorf("flows were looked at after %v removals of leftovers, want 0 and 1", s.flowsCheckedAfter)
			}
		})
	})
}

func TestACheckThatHangsFailsLivez(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		c.synced.Open()
		kernel.with(func(s *kernelState) { s.hung = true })
		time.Sleep(2 * time.Minute)
		if got := c.status.Livez(httptest.NewRecorder()); got != http.StatusServiceUnavailable {
			t.Errorf("/livez gave %d while no change could be applied", got)
		}
	})
}

func TestAnOutageOfOneFamilyIsCountedAndLeavesTheNodeHealthy(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		kernel.with(func(s *kernelState) { s.outage = service.Outage{Family: ipfamily.IPv6, Err: errors.New("broken")} })
		c.onNode(nil, testNode())
		c.onService(nil, plainService("six", "fd00::1"))
		c.synced.Open()
		time.Sleep(time.Hour)
		c.onService(nil, plainService("b", "10.96.0.2"))
		kernel.has(t, 1, "a", "b")
		if got := c.status.Healthz(httptest.NewRecorder()); got != http.StatusOK {
			t.Errorf("/healthz gave %d", got)
		}
		if !c.metrics.failures.DeleteLabelValues("IPv6") || c.metrics.lastSync.DeleteLabelValues("IPv6") || !c.metrics.lastSync.DeleteLabelValues("IPv4") {
			t.Error("the metrics do not show IPv6 as failing and IPv4 as up to date")
		}
	})
}

func TestMemoryIsFreedOnceAfterEachFullSync(t *testing.T) {
	withSyncer(t, nil, func(t *testing.T, c *clusterState, kernel *fakeKernel, _ *logBuffer) {
		c.synced.Open()
		time.Sleep(time.Minute)
		c.onService(nil, plainService("b", "10.96.0.2"))
		time.Sleep(time.Minute)
		kernel.with(func(s *kernelState) { s.flushed = true })
		time.Sleep(time.Minute)
		kernel.with(func(s *kernelState) {
			if s.freed != 2 || s.replaces != 2 {
				t.Errorf("memory was freed %d times after %d full syncs, want 2 and 2", s.freed, s.replaces)
			}
		})
	})
}

func TestATransientErrorDoesNotRuleOutAMode(t *testing.T) {
	captureLog(t)
	synctest.Test(t, func(t *testing.T) {
		for _, final := range []error{nil, unix.EOPNOTSUPP} {
			results := []error{fmt.Errorf("load: %w", unix.ENOMEM), xtables.ErrBusy, final}
			m := mode{supported: func(context.Context) (err error) { err, results = results[0], results[1:]; return err }}
			if got := m.checkSupport(t.Context()); !errors.Is(got, final) {
				t.Errorf("got %v, want %v", got, final)
			}
		}
	})
}
