package why

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/labtest"
)

func TestTheCollectorGetsOneTraceWithASpanForEachStep(t *testing.T) {
	if testing.Short() {
		t.Skip("building the OpenTelemetry Collector's receiver takes minutes")
	}
	f := serial(t)
	collector := filepath.Join(cluster.Cache.Dir, "bin", "otlp-receiver")
	build := exec.CommandContext(f.Ctx, "go", "-C", "testdata/collector", "build", "-buildvcs=false", "-o", collector, ".")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build the receiver: %v: %s", err, out)
	}
	f.Must(node2.StartDaemon(f.Ctx, "collector", collector))
	f.Cleanup(func() { f.Must(node2.StopDaemon(f.Ctx, "collector", syscall.SIGKILL)) })
	f.Reconfigure(node2, "tracing: {endpoint: '127.0.0.1:4317', samplingRatePerMillion: 1000000}")
	f.pod(node2, `automountServiceAccountToken: false, volumes: [{name: data, emptyDir: {}}], initContainers: [{name: init, image: IMAGE, command: ["true"]}],
  containers: [{APP, volumeMounts: [{name: data, mountPath: /data}], readinessProbe: {exec: {command: ["true"]}}}]`)
	uid := string(f.Await("web", "is Ready", labtest.IsReady).UID)
	traces := func() (found []string) {
		printed, err := os.ReadFile(node2.LogFile("collector"))
		f.Must(err)
		return slices.DeleteFunc(labtest.Lines(string(printed)), func(line string) bool { return !strings.Contains(line, uid) })
	}
	f.Eventually("a trace", func() error { return labtest.Want(len(traces()) > 0, "none has come") })
	// Neither a restart of the agent nor the pod's end is another start.
	f.Must(node2.Restart(f.Ctx))
	f.Delete("web", 1)
	f.AwaitGone("web")
	if count := len(traces()); count != 1 {
		t.Fatalf("%d traces came, want 1", count)
	}

	type span struct{ TraceID, SpanID, ParentSpanID, Name, StartTimeUnixNano, EndTimeUnixNano string }
	var trace struct {
		ResourceSpans []struct{ ScopeSpans []struct{ Spans []span } }
	}
	f.Must(json.Unmarshal([]byte(traces()[0]), &trace))
	spans := trace.ResourceSpans[0].ScopeSpans[0].Spans
	var names []string
	for _, s := range spans[1:] {
		names = append(names, s.Name)
		orphan := !slices.ContainsFunc(spans, func(other span) bool { return other.SpanID == s.ParentSpanID })
		if orphan || s.TraceID != spans[0].TraceID || s.StartTimeUnixNano < spans[0].StartTimeUnixNano || s.EndTimeUnixNano > spans[0].EndTimeUnixNano {
			t.Errorf("span %+v is not within %+v", s, spans[0])
		}
	}
	slices.Sort(names)
	if got, want := strings.Join(names, " "), "admission cgroup probes pull pull run sandbox start start volume volumes"; got != want || spans[0].Name != "pod start" {
		t.Errorf("%q has the spans %q, want %q", spans[0].Name, got, want)
	}
}
