package cluster

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// follow is "kubectl logs -f". The function that it returns takes the next line, or "" at the end.
func (f *fixture) follow(pod *v1.Pod) (next func() string) {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Ctx, 2*labtest.WaitTimeout)
	f.Cleanup(cancel)
	stream, err := f.Pods.GetLogs(pod.Name, &v1.PodLogOptions{Follow: true}).Stream(ctx)
	f.Must(err)
	f.Cleanup(func() { _ = stream.Close() })
	scanner := bufio.NewScanner(stream)
	return func() string {
		f.Helper()
		scanner.Scan()
		f.Must(scanner.Err())
		return scanner.Text()
	}
}

// logFiles returns how many files hold the log of a pod's container app, and their size together.
func (f *fixture) logFiles(node *lab.Node, pod *v1.Pod) (count int, bytes int64) {
	f.Helper()
	files, err := filepath.Glob(node.Path(fmt.Sprintf("/var/log/pods/%s_%s_%s/app/*", f.NS, pod.Name, pod.UID)))
	f.Must(err)
	for _, file := range files {
		if info, err := os.Stat(file); err == nil { // it may have been rotated meanwhile
			count, bytes = count+1, bytes+info.Size()
		}
	}
	return count, bytes
}

func TestLogsAreFollowedTailedAndKeptForThePreviousRun(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := f.Start(b.pod("talker", labtest.Shell("app", "if [ -e /board/leave ]; then echo again; "+labtest.Idle+"; fi; "+
		"echo one; "+onCue("speak")+"echo two >&2; "+onCue("leave")+"echo three")))
	next := f.follow(pod)
	expect := func(line string) {
		t.Helper()
		if got := next(); got != line {
			t.Fatalf("followed %q, want %q", got, line)
		}
	}
	expect("one")
	// sinceTime counts in whole seconds.
	between := metav1.NewTime(time.Now().Truncate(time.Second).Add(time.Second))
	f.Eventually("the next second", func() error { return labtest.Want(time.Now().After(between.Time), "it has not come") })
	b.cue("speak")
	expect("two")

	for text, options := range map[string]v1.PodLogOptions{
		"one\ntwo\n": {},
		"two\n":      {TailLines: new(int64(1))},
		"on":         {LimitBytes: new(int64(2))},
	} {
		if got := f.Logs(pod.Name, options); got != text {
			t.Errorf("got %q with %v, want %q", got, &options, text)
		}
	}
	stamp, text, _ := strings.Cut(f.Logs(pod.Name, v1.PodLogOptions{SinceTime: &between, Timestamps: true}), " ")
	if at, err := time.Parse(time.RFC3339Nano, stamp); err != nil || at.Before(between.Time) || text != "two\n" {
		t.Errorf("since %v the log is %q at %q, want the second line with its time", between, text, stamp)
	}

	b.cue("leave")
	expect("three")
	expect("")
	f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1))
	if got := f.Logs(pod.Name, v1.PodLogOptions{Previous: true}); got != "one\ntwo\nthree\n" {
		t.Errorf("the previous log is %q, want all three lines", got)
	}
	next = f.follow(pod)
	expect("again")
}

func TestFollowerMissesNoLineWhileTheLogRotates(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	f.RestartAgent(node2, "--container-log-max-size=32Ki", "--container-log-max-files=1000")
	pod := b.pod("counter", labtest.Shell("app", "echo ready; "+onCue("go")+
		"n=0; until [ -e /board/stop ]; do seq $((n+1)) $((n+200)); n=$((n+200)); sleep 0.02; done; echo end $n"))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod = f.Start(pod)
	next := f.follow(pod)
	if got := next(); got != "ready" {
		t.Fatalf("the first line is %q", got)
	}

	b.cue("go")
	for n := 1; ; n++ {
		line := next()
		if line == fmt.Sprint("end ", n-1) {
			break
		}
		if line != strconv.Itoa(n) {
			t.Fatalf("line %d is %q", n, line)
		}
		if n%1000 == 0 {
			if files, _ := f.logFiles(node2, pod); files > 8 {
				b.cue("stop")
			}
		}
	}
	if extra := next(); extra != "" {
		t.Errorf("%q follows the last line", extra)
	}
}

func TestLogsAtFullSpeedStayNearTheirCap(t *testing.T) {
	f := serial(t)
	b := f.sharedDir(node2)
	// The default is five files of 10 MiB. The container writes six times that.
	const limit, line, written = 50 << 20, 4096, 300 << 20
	flood := fmt.Sprintf("yes %s | head -c %d; ", strings.Repeat("x", line-1), written)
	pod := f.Start(b.pod("flood", labtest.Shell("app", onCue("go")+flood+note("done")+labtest.Idle)))

	b.cue("go")
	var mostFiles int
	var mostBytes int64
	f.Eventually("the flood to end", func() error {
		done := b.journalIs("done")()
		files, bytes := f.logFiles(node2, pod)
		mostFiles, mostBytes = max(mostFiles, files), max(mostBytes, bytes)
		return done
	})
	if mostFiles < 2 || mostBytes > 2*limit {
		t.Errorf("the logs peaked at %d MiB in %d files, want them rotated and near %d MiB", mostBytes>>20, mostFiles, limit>>20)
	}
	f.Eventually("the logs to be within their cap", func() error {
		files, bytes := f.logFiles(node2, pod)
		return labtest.Want(files <= 5 && bytes <= limit, "%d files hold %d MiB", files, bytes>>20)
	})
}
