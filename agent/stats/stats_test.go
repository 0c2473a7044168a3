package stats

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestEveryLayoutGivesTheSameUsage(t *testing.T) {
	for _, l := range layouts() {
		t.Run(l.name, func(t *testing.T) {
			w := newFixture(t, l)
			wantIn(t, w.scrape(w.WriteResource),
				`container_cpu_usage_seconds_total{container="app",namespace="shop",pod="web"} 2.5 `,
				`container_memory_working_set_bytes{container="app",namespace="shop",pod="web"} 6000 `,
				`container_start_time_seconds{container="app",namespace="shop",pod="web"} 2000`+"\n",
				`pod_memory_working_set_bytes{namespace="shop",pod="web"} 6000 `,
				"node_memory_working_set_bytes 6000 ", "node_cpu_usage_seconds_total 2.5 ")

			app := `{container="app",id="` + l.within + `",image="web:1",name="c1",namespace="shop",pod="web"`
			network := `{container="",id="` + l.sandbox + `",image="pause:3",name="s1",namespace="shop",pod="web"`
			if l.sandbox == "" {
				network = `{container="",id="` + l.pod + `",image="",name="",namespace="shop",pod="web"`
			}
			cadvisor := w.scrape(w.WriteCAdvisor)
			wantIn(t, cadvisor,
				"container_cpu_usage_seconds_total"+app+`,cpu="total"} 2.5 `, "container_cpu_system_seconds_total"+app+"} 0.5 ",
				"container_cpu_cfs_throttled_periods_total"+app+"} 6 ", "container_cpu_cfs_throttled_seconds_total"+app+"} 0.5 ",
				"container_memory_rss"+app+"} 5000 ", "container_memory_cache"+app+"} 4000 ", "container_memory_swap"+app+"} 64 ",
				"container_spec_memory_limit_bytes"+app+"} 10000 ", "container_spec_memory_swap_limit_bytes"+app+"} 0 ",
				"container_oom_events_total"+app+"} 2 ", "container_processes"+app+"} 2 ",
				"container_fs_writes_bytes_total"+app+`,device="/dev/sda"} 400 `, "container_fs_reads_total"+app+`,device="/dev/sda"} 3 `,
				"container_network_transmit_packets_dropped_total"+network+`,interface="eth0"} 4 `,
				"container_network_receive_bytes_total"+network+`,interface="a\"\\b"} 5 `)
			if got := strings.Contains(cadvisor, "container_pressure_cpu_waiting_seconds_total"+app+"} 3 "); got != l.v2 {
				t.Errorf("pressure is reported: %t", got)
			}
			if strings.Contains(cadvisor, `interface="lo"`) || w.calls.Load() != 0 {
				t.Errorf("the loopback is reported, or the runtime was asked for figures (%d times)", w.calls.Load())
			}

			w.run()
			summary, err := w.Summary(t.Context(), false)
			must(t, err)
			text, err := json.Marshal(summary)
			must(t, err)
			wantIn(t, string(text), `"name":"kubelet"`, `"name":"pods"`, `"maxpid":3000,"curproc":77`, `"process_count":2`,
				`"availableBytes":4000,"usageBytes":9000,"workingSetBytes":6000,"rssBytes":5000,"pageFaults":7`,
				`"name":"eth0","rxBytes":1000,"rxErrors":1,"txBytes":2000,"txErrors":3,"interfaces"`)

			node, pods, err := w.Memory(t.Context())
			must(t, err)
			wantPods := uint64(4000)
			if l.all == "" {
				wantPods = *node.AvailableBytes
			}
			if *node.AvailableBytes != 1024000-6000 || *pods.AvailableBytes != wantPods {
				t.Errorf("available: %d on the node and %d to pods", *node.AvailableBytes, *pods.AvailableBytes)
			}
		})
	}
}

func TestTheSummaryHasPressureFiguresOnEveryLayout(t *testing.T) {
	for _, l := range layouts() {
		w := newFixture(t, l)
		summary, err := w.Summary(t.Context(), true)
		must(t, err)
		node, pod := summary.Node, summary.Pods[0]
		app := pod.Containers[0]
		if node.CPU.PSI == nil || node.Memory.PSI == nil || pod.CPU.PSI == nil || pod.Memory.PSI == nil || app.CPU.PSI == nil || app.Memory.PSI == nil || app.IO == nil {
			t.Fatalf("%s: pressure figures are missing from %+v", l.name, summary)
		}
		if stalled := app.CPU.PSI.Some.Total; (stalled > 0) != l.v2 {
			t.Errorf("%s: the container stalled for %d µs", l.name, stalled)
		}
	}
}

func TestTheRuntimeAnswersForAContainerWithoutACgroup(t *testing.T) {
	w := newFixture(t, layouts()[0])
	w.setPods(webPod("vm"))
	wantIn(t, w.scrape(w.WriteResource), `container_memory_working_set_bytes{container="app",namespace="shop",pod="web"} 123 3000000`)
	before := w.calls.Load()
	if _, err := w.Pods(t.Context(), pool{w}.Pods()); err != nil || w.calls.Load() != before {
		t.Errorf("Pods asked the runtime, or failed: %v", err)
	}
}

func TestAContainerIsNeverReportedAsZero(t *testing.T) {
	w := newFixture(t, layouts()[0])
	w.write("sys/fs/cgroup/cpu,cpuacct"+w.within, map[string]string{"cpuacct.usage": "0\n"})
	for _, id := range []string{"c1", "exited", "../podu1"} {
		w.setPods(webPod(id))
		if text := w.scrape(w.WriteResource); strings.Contains(text, `container="app"`) || !strings.Contains(text, `pod="web"`) {
			t.Errorf("with container %s:\n%s", id, text)
		}
	}
}

func TestAResizeShowsAndAPodThatLeftIsForgotten(t *testing.T) {
	w := newFixture(t, layouts()[1])
	w.scrape(w.WriteCAdvisor)
	must(t, w.MeasureDisk(t.Context(), pool{w}.Pods()))
	w.write("sys/fs/cgroup"+w.within, map[string]string{"memory.max": "20000\n"})
	namesake := webPod("c1")
	namesake.UID = "u0"
	w.setPods(namesake, webPod("c1"))
	wantIn(t, w.scrape(w.WriteCAdvisor), `name="c1",namespace="shop",pod="web"} 20000 `)

	w.setPods()
	if text := w.scrape(w.WriteCAdvisor); strings.Contains(text, "shop") || len(w.pods)+len(w.disk.entries) > 0 {
		t.Errorf("%d pods and %d disk figures are kept", len(w.pods), len(w.disk.entries))
	}
}

func TestScrapesShareASampleBrieflyAndEvictionNever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFixture(t, layouts()[0])
		use := func(bytes string) {
			w.write("sys/fs/cgroup/memory"+w.within, map[string]string{"memory.usage_in_bytes": bytes})
		}
		const app = `name="c1",namespace="shop",pod="web"} `
		w.scrape(w.WriteResource)
		use("9001")
		wantIn(t, w.scrape(w.WriteCAdvisor), app+"9000 ")
		time.Sleep(scrapeMaxAge)
		wantIn(t, w.scrape(w.WriteCAdvisor), app+"9001 ")
		use("9002")
		all, err := w.Pods(t.Context(), pool{w}.Pods())
		must(t, err)
		if got := *all[0].Containers[0].Memory.UsageBytes; got != 9002 {
			t.Errorf("an eviction would go by %d bytes, want 9002", got)
		}
	})
}

func TestOnlyWhatCannotChangeIsCachedForAnIdleContainer(t *testing.T) {
	for _, l := range layouts()[:2] {
		synctest.Test(t, func(t *testing.T) {
			w := newFixture(t, l)
			memory, cpu, kills, usage := "sys/fs/cgroup/memory", "sys/fs/cgroup/cpu,cpuacct", "memory.oom_control", "memory.usage_in_bytes"
			if l.v2 {
				memory, cpu, kills, usage = "sys/fs/cgroup", "sys/fs/cgroup", "memory.events", "memory.current"
			}
			app := `{container="app",id="` + l.within + `",image="web:1",name="c1",namespace="shop",pod="web"`
			after := func(killed, want string, more ...string) {
				t.Helper()
				w.write(memory+l.within, map[string]string{kills: "oom_kill " + killed + "\n"})
				time.Sleep(15 * time.Second)
				w.scrape(w.WriteResource)
				wantIn(t, w.scrape(w.WriteCAdvisor), append(more, "container_oom_events_total"+app+"} "+want+" ", "container_processes"+app+"} 2 ")...)
			}
			after("1", "1")
			after("2", "2") // It was not yet known to be idle.
			w.write(memory+l.within, map[string]string{"memory.stat": "inactive_file 1000\n", "io.stat": "8:0 rios=3 wios=9\n"})
			writes := map[bool]string{false: "4 ", true: "9 "}[l.v2]
			after("3", "2", "container_memory_working_set_bytes"+app+"} 8000 ", "container_fs_writes_total"+app+`,device="/dev/sda"} `+writes)
			w.write(cpu+l.within, map[string]string{"cpuacct.usage": "2500001000\n", "cpu.stat": "usage_usec 2500001\n"})
			after("4", "4")
			after("5", "5")
			w.write(memory+l.within, map[string]string{usage: "8000\n"})
			after("6", "6")
		})
	}
}

func TestCPUIsAveragedOverARecentWindow(t *testing.T) {
	start := time.Unix(0, 0)
	r := newCgroupInfo("", start, false).rate
	for _, step := range []struct {
		at, used time.Duration
		cores    float64
	}{{4, 2, 0.5}, {100, 10, 0.1}, {120, 30, 1}, {125, 30, 0.8}, {130, 30, 0}, {150, 1, 0}} {
		if got := r.nanoCores(cpuSample{start.Add(step.at * time.Second), step.used * time.Second}); got != uint64(step.cores*1e9) {
			t.Errorf("at %d s: %d nanocores, want %g cores", step.at, got, step.cores)
		}
	}
}

func TestOneFileSystemIsOnePointer(t *testing.T) {
	nodefs, imagefs, containerfs, err := newFixture(t, layouts()[0]).Filesystems(t.Context())
	if err != nil || nodefs != imagefs || nodefs != containerfs || *nodefs.CapacityBytes == 0 {
		t.Errorf("got %p, %p, %p and %v", nodefs, imagefs, containerfs, err)
	}
}

// missingStore is a runtime whose image folder does not exist.
type missingStore struct{ Runtime }

func (missingStore) ImageFsInfo(context.Context, *rt.ImageFsInfoRequest, ...grpc.CallOption) (*rt.ImageFsInfoResponse, error) {
	return &rt.ImageFsInfoResponse{ImageFilesystems: []*rt.FilesystemUsage{{}}}, nil
}

func TestConcurrentCallersEachGetTheErrorOfAMissingImageFolder(t *testing.T) {
	s := New(Options{RootDir: t.TempDir(), Runtime: missingStore{}})
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for range 20_000 {
				if nodefs, _, _, err := s.Filesystems(t.Context()); nodefs == nil || !errors.Is(err, fs.ErrNotExist) {
					t.Errorf("got %v and %v, want nodefs and a missing folder", nodefs, err)
					return
				}
			}
		})
	}
	callers.Wait()
}

func TestLabelValuesAreEscapedAndValidUTF8(t *testing.T) {
	if got, want := labelSet("id", "a\\b\"c\nd\xff", "pod", ""), `id="a\\b\"c\nd`+"\uFFFD"+`",pod=""`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
