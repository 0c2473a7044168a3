package probes

import (
	"context"
	"errors"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"

	"keelson/internal/podspec"
)

// maxOutput is how much of a command's output or a reply's body is looked at.
const maxOutput = 10 << 10

// A verdict is the outcome of one try.
type verdict int

const (
	succeeded verdict = iota
	// warned passes, with something to tell the pod's owner.
	warned
	failed
	// errored says nothing about the container: the probe could not be carried out.
	errored
)

func (v verdict) passed() bool { return v == succeeded || v == warned }

// A finding is a verdict and the words for its event.
type finding struct {
	verdict verdict
	detail  string
}

// check tries a probe once.
func check(ctx context.Context, runtime Runtime, t Target, spec *v1.Probe) finding {
	timeout := seconds(orDefault(spec.TimeoutSeconds, 1))
	var seen finding
	var err error
	switch {
	case spec.Exec != nil:
		seen, err = checkExec(ctx, runtime, t, spec.Exec, timeout)
	case spec.HTTPGet != nil:
		seen, err = checkHTTP(ctx, t, spec.HTTPGet, timeout)
	case spec.TCPSocket != nil:
		seen, err = checkTCP(ctx, t, spec.TCPSocket, timeout)
	case spec.GRPC != nil:
		seen, err = checkGRPC(ctx, t, spec.GRPC, timeout)
	default:
		err = errors.New("the probe has no exec, httpGet, tcpSocket or grpc handler")
	}
	if err != nil {
		return finding{errored, err.Error()}
	}
	return seen
}

// report records the event, if any, that a finding calls for.
func report(events record.EventRecorder, t Target, kind Kind, seen finding) {
	reason, what := "Unhealthy", "failed"
	switch seen.verdict {
	case succeeded:
		return
	case warned:
		reason, what = "ProbeWarning", "warning"
	case errored:
		what = "errored and resulted in unknown state"
	}
	events.Event(podspec.Reference(t.Pod, t.Container.Name), v1.EventTypeWarning, reason, fmt.Sprintf("%s probe %s: %s", kind, what, clip(seen.detail)))
}

// clip makes a container's words fit for an API object.
func clip(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), maxOutput)], "?")
}
