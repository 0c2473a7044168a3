package addons

import (
	_ "embed"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

var (
	//go:embed testdata/syslog-ng.conf
	shipperConfig string
	//go:embed testdata/shipper.yaml
	shipperPod string
	//go:embed testdata/writer.yaml
	writerPod string
)

func TestALogShipperLosesNoLineThroughRotationsAndRestarts(t *testing.T) {
	f := begin(t)
	f.push("addons/syslog-ng:1", registry.Config{Entrypoint: []string{"syslog-ng"}},
		f.debian("syslog-ng-core", "syslog-ng-scl", "libglib2.0-0", "libivykis0", "libjson-c5", "libnet1", "libpcre3", "libwrap0"),
		registry.Layer{"syslog-ng.conf": {Text: shipperConfig}})
	f.Reconfigure(node2, "{containerLogMaxSize: 256Ki, containerLogMaxFiles: 3, containerLogMonitorInterval: 3s}")
	f.logOnFailure("shipper")
	f.Start(f.podOf(shipperPod, node2))
	writer := f.Start(f.podOf(writerPod, node2))
	f.awaitShipped(writer)

	// By the third rotation, one file has been compressed or removed.
	f.rotate(writer, 0)
	f.rotate(writer, 0)
	f.Must(node2.Kill(f.Ctx))
	f.Must(node2.Start(f.Ctx, node2.Agent()))
	f.rotate(writer, 0)

	f.tell(writer, "exit")
	restarted := f.Await(writer.Name, "has restarted", labtest.Restarted("app", 1))
	f.awaitShipped(restarted)
	f.rotate(restarted, 1)

	last, err := strconv.Atoi(f.On(node2, "cat "+stateDir(writer)+"/last"))
	f.Must(err)
	shipped := f.shipped()
	for number := 1; number <= len(shipped); number++ {
		instance := writer
		if number > last {
			instance = restarted
		}
		if got, want := shipped[number], shortID(instance); got != want {
			t.Fatalf("line %d of %d was shipped as from the containers %q, want once from %s", number, len(shipped), got, want)
		}
	}
	t.Logf("%d lines were shipped, %d of them from the first instance", len(shipped), last)
}

func stateDir(writer *v1.Pod) string {
	return fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~empty-dir/state", writer.UID)
}

// shortID is the container's ID as the shipper gives it, from the name of the log's link.
func shortID(writer *v1.Pod) string {
	_, id, _ := strings.Cut(labtest.StatusOf(writer, "app").ContainerID, "://")
	return id[:12]
}

func (f fixture) tell(writer *v1.Pod, request string) {
	f.Helper()
	f.On(node2, "touch "+stateDir(writer)+"/"+request)
}

// rotate fills an instance's log, and waits until the shipper has followed it into a new file.
func (f fixture) rotate(writer *v1.Pod, instance int) {
	f.Helper()
	path := node2.Path(fmt.Sprintf("/var/log/pods/%s_%s_%s/app/%d.log", f.NS, writer.Name, writer.UID, instance))
	before, err := os.Stat(path)
	f.Must(err)
	f.tell(writer, "fill")
	f.Eventually("the log to be rotated", func() error {
		now, err := os.Stat(path)
		return labtest.Want(err == nil && !os.SameFile(before, now) && now.Size() > 0, "there is no new file with lines (error: %v)", err)
	})
	f.awaitShipped(writer)
}

// awaitShipped waits until the shipper has the line that is the writer's last one now.
func (f fixture) awaitShipped(writer *v1.Pod) {
	f.Helper()
	var number int
	f.Eventually("the writer to log", func() error {
		text, err := f.Pods.GetLogs(writer.Name, &v1.PodLogOptions{TailLines: new(int64(1))}).DoRaw(f.Ctx)
		if err == nil {
			_, err = fmt.Sscan(string(text), &number)
		}
		return err
	})
	f.Eventually(fmt.Sprint("line ", number, " to be shipped"), func() error {
		shipped := f.shipped()
		return labtest.Want(shipped[number] != "", "%d others were", len(shipped))
	})
}

// shipped returns, for the number of each line that was shipped, the container's ID once for each time.
func (f fixture) shipped() map[int]string {
	f.Helper()
	text, _ := os.ReadFile(node2.Path("/mnt/shipped/" + f.NS + "/writer/app")) // there is none before the first line
	shipped := map[int]string{}
	for line := range strings.Lines(string(text)) {
		if !strings.HasSuffix(line, "\n") {
			break
		}
		var id, padding string
		var number int
		if _, err := fmt.Sscan(line, &id, &number, &padding); err != nil || len(padding) != 1 && len(padding) != 1000 {
			f.Fatalf("the shipper wrote %q", line)
		}
		shipped[number] += id
	}
	return shipped
}
