package diagnose

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod"
	"keelson/cri/logs"
	"keelson/eviction"
	"keelson/internal/diagnosis"
	"keelson/internal/secret"
	"keelson/internal/writes"
	"keelson/network/pod/cni"
)

const (
	logLines, logBytes = 10, 2048
	// checkTimeout keeps a CNI plugin, a runtime, a disk or an API server that hangs from holding up the rest of an answer.
	checkTimeout = 3 * time.Second
)

// Sources are where the facts come from. None may wait for the API server, except Reach, Secrets and NetworkPolicy.
type Sources struct {
	Diagnostics func() []pod.Diagnostics
	Node        func() *v1.Node
	Signals     func(context.Context) []eviction.SignalStatus
	// Failures lists the writes that keep failing.
	Failures *writes.Failures
	// Reach makes one short request to the API server.
	Reach func(context.Context) error
	// Secrets returns the values of the Secrets that a pod names, and whether it has them all. With a cancelled
	// context it returns only those in the cache.
	Secrets func(context.Context, *v1.Pod) (values [][]byte, complete bool)
	// CheckNetwork runs CNI's CHECK on a sandbox.
	CheckNetwork func(ctx context.Context, sandboxID string) error
	// Proxy is nil on a node whose Services are left to another program.
	Proxy Proxy
	// NetworkPolicy is nil on a node where Keelson enforces none.
	NetworkPolicy NetworkPolicy
	// PodNetwork is used to connect to a Service from a pod's network namespace.
	PodNetwork PodNetwork
}

// Handler serves the routes under /why/. Each answers with a list of reports.
func (s Sources) Handler() http.Handler {
	mux := http.NewServeMux()
	for pattern, answer := range map[string]func(*http.Request) ([]diagnosis.Report, error){
		"node": s.node, "pods": s.pods, "pods/{namespace}": s.pods, "pods/{namespace}/{name}": s.pod,
		"services/{namespace}": s.services, "services/{namespace}/{name}": s.service,
		"pods/{namespace}/{name}/to/{peerNamespace}/{peer}/{protocol}/{port}": s.connection,
		"pods/{namespace}/{name}/to-address/{address}/{protocol}/{port}":      s.connection,
	} {
		mux.HandleFunc("GET /why/"+pattern, func(w http.ResponseWriter, r *http.Request) {
			reports, err := answer(r)
			if err != nil {
				// Not 404, which is what a node without these routes says.
				http.Error(w, err.Error(), http.StatusUnprocessableEntity)
				return
			}
			node := s.Node().Name
			for i := range reports {
				reports[i].Node = node
			}
			w.Header().Set("Content-Type", "application/json")
			_ = json.NewEncoder(w).Encode(reports) // a client that has left needs no reply
		})
	}
	return mux
}

func (s Sources) node(r *http.Request) ([]diagnosis.Report, error) {
	ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
	defer cancel()
	report := explainNode(s.Node(), s.Signals(ctx), s.Reach(r.Context()), time.Now())
	if s.NetworkPolicy != nil {
		report = withPolicyProblem(report, s.NetworkPolicy.Problem())
	}
	return []diagnosis.Report{withFailingWrites(report, s.Failures.List(), time.Now())}, nil
}

func (s Sources) pods(r *http.Request) ([]diagnosis.Report, error) {
	// A list makes no request, and reads no log.
	cancelled, cancel := context.WithCancel(r.Context())
	cancel()
	var reports []diagnosis.Report
	failing := s.Failures.List()
	for _, d := range s.Diagnostics() {
		if namespace := r.PathValue("namespace"); namespace != "" && d.Pod.Namespace != namespace {
			continue
		}
		secrets, complete := s.Secrets(cancelled, d.Pod)
		report := explainPod(d, podOutput{withheld: !complete}, time.Now())
		report = withFailingWrites(report, writesOf(d.Pod, failing), time.Now())
		report.Steps = nil
		reports = append(reports, redacted(report, secrets))
	}
	slices.SortFunc(reports, func(a, b diagnosis.Report) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return reports, nil
}

func (s Sources) pod(r *http.Request) ([]diagnosis.Report, error) {
	namespace, name := r.PathValue("namespace"), r.PathValue("name")
	d, found := choosePod(s.Diagnostics(), namespace, name)
	if !found {
		return nil, fmt.Errorf("node %s knows of no pod %s/%s; if it should, `why node` says whether it can reach the API server", s.Node().Name, namespace, name)
	}
	ctx, cancel := context.WithTimeout(r.Context(), checkTimeout)
	defer cancel()
	secrets, complete := s.Secrets(ctx, d.Pod)
	report := explainPod(d, podOutput{!complete, func(path string) []string {
		lines, _ := withTimeout(r.Context(), func(context.Context) []string { return lastLines(path) })
		return lines
	}}, time.Now())
	report = withFailingWrites(report, writesOf(d.Pod, s.Failures.List()), time.Now())
	if sandboxes := d.Runtime.Sandboxes; !d.Terminating && !d.Pod.Spec.HostNetwork && len(sandboxes) > 0 && sandboxes[0].Ready {
		err, answered := withTimeout(r.Context(), func(ctx context.Context) error { return s.CheckNetwork(ctx, sandboxes[0].ID) })
		if answered && !errors.Is(err, cni.ErrUnchecked) {
			report = withNetworkCheck(report, err)
		}
	}
	return []diagnosis.Report{redacted(report, secrets)}, nil
}

// redacted removes secrets from all of a report but the fields that identify its subject.
func redacted(report diagnosis.Report, secrets [][]byte) diagnosis.Report {
	identity := report
	const minLength = 6 // a Secret may hold such values as "true", which would blank out ordinary words
	report.MapText(secret.Redactor(secrets, minLength))
	report.Namespace, report.Name, report.Kind, report.Status = identity.Namespace, identity.Name, identity.Kind, identity.Status
	return report
}

// withTimeout gives up on a call after checkTimeout, even on one that is stuck in the kernel.
func withTimeout[T any](ctx context.Context, call func(context.Context) T) (result T, answered bool) {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	done := make(chan T, 1)
	go func() { done <- call(ctx) }()
	select {
	case result = <-done:
	case <-ctx.Done():
	}
	return result, ctx.Err() == nil
}

// choosePod chooses among the pods of one name: the newest that
// a source has, unless that waits for an older one to terminate.
func choosePod(all []pod.Diagnostics, namespace, name string) (chosen pod.Diagnostics, found bool) {
	rank := func(d pod.Diagnostics) int {
		switch {
		case slices.Contains(d.WaitsFor, namespace+"/"+name):
			return 0
		case d.Gone:
			return 1
		default:
			return 2
		}
	}
	for _, d := range all {
		if d.Pod.Namespace == namespace && podName(d) == name && (!found || rank(d) >= rank(chosen)) {
			chosen, found = d, true
		}
	}
	return chosen, found
}

func lastLines(path string) []string {
	text, _ := logs.Tail(path, logLines, logBytes) // a container that never started has no log
	lines := strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
	if len(text) >= logBytes && len(lines) > 0 {
		// The first line is cut, perhaps in the middle of a secret, which redaction would then miss.
		return lines[1:]
	}
	return lines
}

// Serve answers on a socket that only root can reach, until ctx ends.
func Serve(ctx context.Context, socket string, handler http.Handler) error {
	// The folder keeps others out from before the socket exists.
	dir := filepath.Dir(socket)
	if err := errors.Join(os.MkdirAll(dir, 0o700), os.Chmod(dir, 0o700)); err != nil {
		return err
	}
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	listener, err := net.Listen("unix", socket)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
