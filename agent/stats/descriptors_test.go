package stats

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestOpenFilesAndDevicesAreReported(t *testing.T) {
	for _, l := range layouts() {
		synctest.Test(t, func(t *testing.T) {
			w := newFixture(t, l)
			open := func(link, target string) {
				path := filepath.Join(w.root, "proc", link)
				must(t, os.MkdirAll(filepath.Dir(path), 0o755))
				must(t, os.Symlink(target, path))
			}
			open("42/fd/0", "/dev/null")
			open("42/fd/3", "socket:[7]")
			open("43/fd/0", "pipe:[8]")
			w.write("proc/42", map[string]string{"limits": "Max processes  5  6  processes\nMax open files    1024    4096    files\n"})
			app := `{container="app",id="` + l.within + `",image="web:1",name="c1",namespace="shop",pod="web"`
			wantIn(t, w.scrape(w.WriteCAdvisor),
				"container_file_descriptors"+app+"} 3 ", "container_sockets"+app+"} 1 ", "container_ulimits_soft"+app+`,ulimit="max_open_files"} 1024 `,
				"container_blkio_device_usage_total"+app+`,device="/dev/sda",major="8",minor="0",operation="Write"} 400 `,
				"container_spec_memory_reservation_limit_bytes"+app+"} 0 ", "container_memory_events_high_total"+app+"} 0 ",
				"container_fs_io_time_seconds_total{")

			// A container that has not run cannot have opened anything, so its files are not counted again.
			open("43/fd/1", "pipe:[9]")
			time.Sleep(2 * descriptorsMaxAge)
			wantIn(t, w.scrape(w.WriteCAdvisor), "container_file_descriptors"+app+"} 3 ")
			w.write("sys/fs/cgroup/cpu,cpuacct"+l.within, map[string]string{"cpuacct.usage": "3000000000\n"})
			w.write("sys/fs/cgroup"+l.within, map[string]string{"cpu.stat": "usage_usec 3000000\n"})
			time.Sleep(scrapeMaxAge)
			wantIn(t, w.scrape(w.WriteCAdvisor), "container_file_descriptors"+app+"} 4 ")
		})
	}
}

func TestTheOldestCountOfOpenFilesIsRenewedFirst(t *testing.T) {
	counted := func(name string, age time.Duration) row {
		r := row{sample: &sample{}, labels: name, container: &cgroupInfo{}}
		if r.CPU = time.Second; age > 0 {
			r.container.descriptors.Store(&descriptors{at: time.Now().Add(-age)})
		}
		return r
	}
	var got []string
	for _, r := range dueForCount([]row{counted("stale", 2*time.Minute), counted("fresh", time.Second), counted("old", time.Hour), counted("never", 0)}) {
		got = append(got, r.labels)
	}
	if want := []string{"never", "old", "stale"}; !slices.Equal(got, want) {
		t.Errorf("counted in the order %q, want %q", got, want)
	}
}
