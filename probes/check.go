package probes

import (
	"context"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"keelson/internal/podspec"
)

// maxOutput is how much of a command's output or a reply's body is looked at.
const maxOutput = 10 << 10

type outcome int

const (
	succeeded outcome = iota
	// warned passes, and records a ProbeWarning event.
	warned
	failed
	// errored says nothing about the container: the probe could not be carried out.
	errored
)

func (o outcome) passed() bool { return o == succeeded || o == warned }

// A checkResult is an outcome and the message for its event.
type checkResult struct {
	outcome outcome
	detail  string
}

func check(ctx context.Context, runtime Runtime, t Target, spec *v1.Probe) checkResult {
	timeout := seconds(orDefault(spec.TimeoutSeconds, 1))
	if spec.Exec != nil {
		return checkExec(ctx, runtime, t, spec.Exec, timeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	switch {
	case spec.HTTPGet != nil:
		return checkHTTP(ctx, t, spec.HTTPGet)
	case spec.TCPSocket != nil:
		return checkTCP(ctx, t, spec.TCPSocket)
	case spec.GRPC != nil:
		return checkGRPC(ctx, t, spec.GRPC, timeout)
	}
	return checkResult{errored, "the probe has no exec, httpGet, tcpSocket or grpc handler"}
}

// recordEvent records a warning event for any result but a plain success.
func recordEvent(events record.EventRecorder, t Target, kind Kind, result checkResult) {
	reason, what := "Unhealthy", "failed"
	switch result.outcome {
	case succeeded:
		return
	case warned:
		reason, what = "ProbeWarning", "warning"
	case errored:
		what = "errored and resulted in unknown state"
	}
	events.Event(podspec.Reference(t.Pod, t.Container.Name), v1.EventTypeWarning, reason, fmt.Sprintf("%s probe %s: %s", kind, what, truncate(result.detail)))
}

// truncate limits a container's output to maxOutput bytes of valid UTF-8, so that it fits an API object.
func truncate(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxOutput)], "?")
}
