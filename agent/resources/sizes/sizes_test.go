package sizes

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func size(cpu string) v1.ResourceRequirements {
	return v1.ResourceRequirements{Requests: v1.ResourceList{"cpu": resource.MustParse(cpu)}, Limits: v1.ResourceList{"memory": resource.MustParse("64Mi")}}
}

func open(t *testing.T, dir string) *Checkpoints {
	t.Helper()
	checkpoints, err := Open(dir)
	must(t, err)
	return checkpoints
}

// onDisk returns the CPU that the files say was granted and given.
func onDisk(t *testing.T, dir string) string {
	t.Helper()
	allocated, actuated := open(t, dir).Recorded("one", "app")
	if allocated == nil || actuated == nil {
		return "none"
	}
	return allocated.Requests.Cpu().String() + " " + actuated.Requests.Cpu().String()
}

// The files in testdata were written by the code of Kubernetes 1.34.3.
func TestTheFilesAreStocksToTheByte(t *testing.T) {
	theirs, ours := t.TempDir(), t.TempDir()
	must(t, os.CopyFS(theirs, os.DirFS("testdata")))
	if got := onDisk(t, theirs); got != "200m 100m" {
		t.Errorf("read %s", got)
	}
	checkpoints := open(t, ours)
	checkpoints.Record("one", "app", size("200m"), size("100m"))
	stopped, stop := context.WithCancel(t.Context())
	stop()
	must(t, checkpoints.Run(stopped))
	for _, name := range []string{"allocated_pods_state", "actuated_pods_state"} {
		want, err := os.ReadFile(filepath.Join("testdata", name))
		must(t, err)
		if got, err := os.ReadFile(filepath.Join(ours, name)); string(got) != string(want) {
			t.Errorf("%s: got %s (%v), want %s", name, got, err, want)
		}
		must(t, os.WriteFile(filepath.Join(ours, name), []byte(strings.Replace(string(want), "64Mi", "65Mi", 1)), 0o600))
	}
	if got := onDisk(t, ours); got != "none" {
		t.Errorf("despite a wrong checksum, read %s", got)
	}
}

// The code of Kubernetes 1.37.2 has added resources at pod level to those files.
func TestResourcesAtPodLevelAreReadAndKept(t *testing.T) {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS("testdata/1.37")))
	checkpoints := open(t, dir)
	checkpoints.Record("two", "app", size("1"), size("1"))
	checkpoints.Record("three", "", size("4"), size("3"))
	must(t, checkpoints.save(&checkpoints.allocated))
	must(t, checkpoints.save(&checkpoints.actuated))
	for uid, want := range map[types.UID]string{"one": "2 1", "two": "0 0", "three": "4 3"} {
		allocated, actuated := open(t, dir).Recorded(uid, "")
		if got := allocated.Requests.Cpu().String() + " " + actuated.Requests.Cpu().String(); got != want {
			t.Errorf("pod %s: got %s, want %s", uid, got, want)
		}
	}
	if got := onDisk(t, dir); got != "200m 100m" {
		t.Errorf("the container has %s", got)
	}
}

func TestANewPodIsWrittenLaterAndAResizeAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		checkpoints := open(t, dir)
		go func() { _ = checkpoints.Run(t.Context()) }()
		expect := func(after time.Duration, want string) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			if got := onDisk(t, dir); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
		checkpoints.Record("one", "app", size("1"), size("1"))
		expect(0, "none")
		expect(batchDelay(1), "1 1")
		checkpoints.Record("one", "app", size("2"), size("1"))
		expect(0, "2 1")
		checkpoints.Forget("one")
		expect(batchDelay(1), "none")
	})
}

func TestTheBytesWrittenForEachPodDoNotGrowWithTheNode(t *testing.T) {
	perPod := func(pods int) (written int) {
		synctest.Test(t, func(t *testing.T) {
			dir := t.TempDir()
			checkpoints := open(t, dir)
			go func() { _ = checkpoints.Run(t.Context()) }()
			var last int64
			// Five pods start each second, and then the node is left alone for two minutes.
			for i := range pods + 600 {
				if i < pods {
					checkpoints.Record(types.UID(strconv.Itoa(i)), "app", size("1"), size("1"))
				}
				time.Sleep(200 * time.Millisecond)
				synctest.Wait()
				if info, err := os.Stat(checkpoints.allocated.path); err == nil && info.Size() != last {
					last, written = info.Size(), written+int(info.Size())
				}
			}
			if got := open(t, dir).Pods().Len(); got != pods {
				t.Errorf("%d of %d pods are on disk", got, pods)
			}
		})
		return written / pods
	}
	// At a fixed interval it would be eight times as much.
	if few, many := perPod(100), perPod(1000); many > 2*few {
		t.Errorf("%d bytes for each of 100 pods, and %d for each of 1000", few, many)
	}
}
