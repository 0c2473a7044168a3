package server

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/config"
	"keelson/cri"
	"keelson/internal/atomicfile"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// fakeAPI knows each token "<name>" but "forged" as the user of that name. A
// user, or a group, named "<verb>:<subresource>" has just that right.
type fakeAPI struct {
	calls atomic.Int32
	away  atomic.Bool
}

func (a *fakeAPI) ReviewToken(_ context.Context, review *authenticationv1.TokenReview) (*authenticationv1.TokenReview, error) {
	if a.calls.Add(1); a.away.Load() {
		return nil, errors.New("away")
	}
	review.Status.Authenticated, review.Status.User.Username = review.Spec.Token != "forged", review.Spec.Token
	return review, nil
}

func (a *fakeAPI) ReviewAccess(_ context.Context, review *authorizationv1.SubjectAccessReview) (*authorizationv1.SubjectAccessReview, error) {
	if a.calls.Add(1); a.away.Load() {
		return nil, errors.New("away")
	}
	spec, what := review.Spec, review.Spec.ResourceAttributes
	review.Status.Allowed = what.Resource == "nodes" && what.Name == "n1" && slices.Contains(spec.Groups, authenticatedGroup) &&
		slices.Contains(append([]string{spec.User}, spec.Groups...), what.Verb+":"+what.Subresource)
	return review, nil
}

// fakeNode runs the pod shop/web, whose container "app" runs and "idle" does
// not. Its streaming URLs spell out the request that they were made for.
type fakeNode struct {
	logPath, streamURL string
	sick               atomic.Bool
}

func (*fakeNode) Pods() []*v1.Pod {
	return []*v1.Pod{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "u1"},
		Spec:       v1.PodSpec{Containers: []v1.Container{{Name: "app", TTY: true}, {Name: "idle"}}},
		Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{
			{Name: "app", ContainerID: "containerd://c1", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}},
		}},
	}}
}

func (n *fakeNode) Pod(namespace, name string) (*v1.Pod, bool) {
	return n.Pods()[0], namespace == "shop" && name == "web"
}

func (*fakeNode) SandboxID(uid types.UID) (string, bool) { return "s1", uid == "u1" }

func (*fakeNode) Containers(types.UID) []*cri.Container { return nil }

func (n *fakeNode) healthy() error {
	if n.sick.Load() {
		return errors.New("the pod loop is stuck")
	}
	return nil
}

func (n *fakeNode) ContainerStatus(_ context.Context, in *rt.ContainerStatusRequest, _ ...grpc.CallOption) (*rt.ContainerStatusResponse, error) {
	if in.ContainerId != "c1" {
		return nil, errors.New("no such container")
	}
	return &rt.ContainerStatusResponse{Status: &rt.ContainerStatus{LogPath: n.logPath, State: rt.ContainerState_CONTAINER_RUNNING}}, nil
}

func (*fakeNode) ListPodSandbox(context.Context, *rt.ListPodSandboxRequest, ...grpc.CallOption) (*rt.ListPodSandboxResponse, error) {
	return &rt.ListPodSandboxResponse{Items: []*rt.PodSandbox{{Metadata: &rt.PodSandboxMetadata{Namespace: "shop", Name: "web", Uid: "u1"}}}}, nil
}

func (*fakeNode) ListContainers(_ context.Context, in *rt.ListContainersRequest, _ ...grpc.CallOption) (*rt.ListContainersResponse, error) {
	labels := map[string]string{"io.kubernetes.pod.uid": "u1", "io.kubernetes.container.name": "app"}
	for key, value := range in.Filter.LabelSelector {
		if labels[key] != value {
			return &rt.ListContainersResponse{}, nil
		}
	}
	return &rt.ListContainersResponse{Containers: []*rt.Container{{Id: "c1", Labels: labels, Metadata: &rt.ContainerMetadata{Name: "app"}}}}, nil
}

func (*fakeNode) ExecSync(_ context.Context, in *rt.ExecSyncRequest, _ ...grpc.CallOption) (*rt.ExecSyncResponse, error) {
	return &rt.ExecSyncResponse{Stdout: fmt.Append(nil, in.ContainerId, in.Cmd)}, nil
}

func (n *fakeNode) Exec(_ context.Context, in *rt.ExecRequest, _ ...grpc.CallOption) (*rt.ExecResponse, error) {
	return &rt.ExecResponse{Url: fmt.Sprintf("%s/exec %s %v %v", n.streamURL, in.ContainerId, in.Cmd, struct{ stdin, stdout, stderr, tty bool }{in.Stdin, in.Stdout, in.Stderr, in.Tty})}, nil
}

func (n *fakeNode) Attach(_ context.Context, in *rt.AttachRequest, _ ...grpc.CallOption) (*rt.AttachResponse, error) {
	return &rt.AttachResponse{Url: fmt.Sprintf("%s/attach %s %v", n.streamURL, in.ContainerId, struct{ stdin, stdout, stderr, tty bool }{in.Stdin, in.Stdout, in.Stderr, in.Tty})}, nil
}

func (n *fakeNode) PortForward(_ context.Context, in *rt.PortForwardRequest, _ ...grpc.CallOption) (*rt.PortForwardResponse, error) {
	return &rt.PortForwardResponse{Url: fmt.Sprintf("%s/forward %s %v", n.streamURL, in.PodSandboxId, in.Port)}, nil
}

// issue makes a certificate, signed by ca or, if that is nil, by itself as a CA.
func issue(t *testing.T, ca *tls.Certificate, name string, groups ...string) *tls.Certificate {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name, Organization: groups}, NotAfter: time.Now().Add(time.Hour),
		IsCA: ca == nil, BasicConstraintsValid: true,
	}
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, key.Public(), ca.PrivateKey)
	must(t, err)
	leaf, err := x509.ParseCertificate(der)
	must(t, err)
	return &tls.Certificate{Certificate: [][]byte{der}, Leaf: leaf, PrivateKey: key}
}

// save writes a certificate to <stem>.crt and its key to <stem>.key.
func save(t *testing.T, c *tls.Certificate, stem string) {
	key, err := x509.MarshalPKCS8PrivateKey(c.PrivateKey)
	must(t, err)
	must(t, atomicfile.Write(stem+".crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Certificate[0]}), 0o600))
	must(t, atomicfile.Write(stem+".key", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
}

// A fixture is a server on loopback, with its secure defaults unless changed.
type fixture struct {
	dir  string
	api  fakeAPI
	node fakeNode
	ca   *tls.Certificate
	// The base URLs of the three ports.
	secure, readOnly, health string
}

func testConfig(dir string) *config.Config {
	cfg := &config.Config{NodeName: "n1", Hostname: "n1", CertDir: dir}
	cfg.EnableServer, cfg.EnableDebuggingHandlers, cfg.EnableSystemLogHandler, cfg.EnableProfilingHandler = new(true), new(true), new(true), new(true)
	cfg.Authentication.Anonymous.Enabled = new(false)
	cfg.Authentication.Webhook.Enabled, cfg.Authorization.Mode = new(true), "Webhook"
	cfg.Authentication.Webhook.CacheTTL.Duration = time.Hour
	cfg.Authorization.Webhook.CacheAuthorizedTTL.Duration = time.Hour
	cfg.ReadOnlyPort, cfg.HealthzPort = 10255, new(int32(10248))
	return cfg
}

func start(t *testing.T, change func(*config.Config)) *fixture {
	f := &fixture{dir: t.TempDir(), ca: issue(t, nil, "ca")}
	save(t, f.ca, filepath.Join(f.dir, "ca"))
	save(t, issue(t, nil, "first"), filepath.Join(f.dir, "kubelet"))
	f.node.logPath = filepath.Join(f.dir, "log/pods/web/app/0.log")
	must(t, os.MkdirAll(filepath.Dir(f.node.logPath), 0o755))
	must(t, os.WriteFile(f.node.logPath, []byte("2026-01-02T03:04:05Z stdout F one\n2026-01-02T03:04:06Z stderr F two\n"), 0o600))

	cfg := testConfig(f.dir)
	cfg.RootDir = f.dir
	cfg.Authentication.X509.ClientCAFile = filepath.Join(f.dir, "ca.crt")
	if change != nil {
		change(cfg)
	}
	s, err := New(testOptions(cfg, &f.node))
	must(t, err)
	s.auth.tokenReviews, s.auth.accessReviews, s.nodeLogs = &f.api, &f.api, filepath.Join(f.dir, "log")
	var addresses []string
	for _, p := range s.ports() {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		addresses = append(addresses, listener.Addr().String())
		go func() { _ = p.serve(t.Context(), listener) }()
	}
	f.secure, f.readOnly, f.health = "https://"+addresses[0], "http://"+addresses[1], "http://"+addresses[2]
	return f
}

func openToAll(cfg *config.Config) {
	cfg.Authentication.Anonymous.Enabled, cfg.Authorization.Mode = new(true), "AlwaysAllow"
}

// A caller makes each request on a new connection.
type caller struct {
	token, upgrade string
	cert           *tls.Certificate
}

// do makes a request given as "METHOD /path".
func (c caller) do(t *testing.T, base, line string) *http.Response {
	t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, base+path, nil)
	must(t, err)
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	if c.upgrade != "" {
		request.Header.Set("Connection", "Upgrade")
		request.Header.Set("Upgrade", c.upgrade)
	}
	settings := &tls.Config{InsecureSkipVerify: true}
	if c.cert != nil {
		settings.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return c.cert, nil }
	}
	reply, err := (&http.Transport{TLSClientConfig: settings, ForceAttemptHTTP2: c.upgrade == ""}).RoundTrip(request)
	must(t, err)
	t.Cleanup(func() { _ = reply.Body.Close() })
	return reply
}

func (c caller) want(t *testing.T, base, line string, code int, fragment string) {
	t.Helper()
	reply := c.do(t, base, line)
	body, err := io.ReadAll(reply.Body)
	must(t, err)
	if reply.StatusCode != code || !strings.Contains(string(body), fragment) {
		t.Errorf("%s as %q: %d %.300q; want %d with %q", line, c.token, reply.StatusCode, body, code, fragment)
	}
}

func testOptions(cfg *config.Config, node *fakeNode) Options {
	return Options{
		Config: cfg, Runtime: node, Pods: node, Healthy: node.healthy, Metrics: prometheus.NewRegistry(), Usage: fakeUsage{},
		ProbeMetrics: prometheus.NewCounter(prometheus.CounterOpts{Name: "prober_probe_total"}), Why: http.NotFoundHandler(),
	}
}
