package podcert

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"

	"keelson/internal/kube"
)

// A fixture is a store with one pod, and an API server that holds only the latest request.
type fixture struct {
	*Store
	t    *testing.T
	pod  *v1.Pod
	spec *v1.PodCertificateProjection

	lock     sync.Mutex
	latest   *podRequest
	watcher  *watch.RaceFreeFakeWatcher
	outage   error
	requests int
	wakes    int
	warnings []string
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{
		t:    t,
		pod:  &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "web", UID: "pod-uid"}, Spec: v1.PodSpec{NodeName: "node1", ServiceAccountName: "robot"}},
		spec: &v1.PodCertificateProjection{SignerName: "a.test/ca", KeyType: "ED25519", CredentialBundlePath: "id.pem"},
	}
	f.Store = New(Options{
		API: f, Node: func() *v1.Node { return &v1.Node{ObjectMeta: metav1.ObjectMeta{UID: "node-uid"}} },
		ServiceAccount: func(_ context.Context, _, name string) (*v1.ServiceAccount, error) {
			return &v1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: name, UID: "account-uid"}}, nil
		},
		Changed: func(types.UID) { f.with(func() { f.wakes++ }) },
		Warn:    func(_ *v1.Pod, reason, _ string) { f.with(func() { f.warnings = append(f.warnings, reason) }) },
	})
	go func() { _ = f.Run(t.Context()) }()
	return f
}

func (f *fixture) with(change func()) {
	f.lock.Lock()
	defer f.lock.Unlock()
	change()
}

func (f *fixture) CreatePodCertificateRequest(_ context.Context, request *podRequest, _ func() (kube.KeyProof, error)) (string, error) {
	f.lock.Lock()
	defer f.lock.Unlock()
	if f.outage != nil {
		return "", f.outage
	}
	f.requests++
	f.latest, request.Name, request.ResourceVersion = request, fmt.Sprint(request.GenerateName, f.requests), "1"
	return request.Name, nil
}

func (f *fixture) PodCertificateRequests(string) kube.Source[*certificatesv1.PodCertificateRequestList] {
	return f
}

func (f *fixture) List(context.Context, metav1.ListOptions) (list *certificatesv1.PodCertificateRequestList, _ error) {
	f.with(func() { list = &certificatesv1.PodCertificateRequestList{Items: []podRequest{*f.latest}} })
	return list, nil
}

func (f *fixture) Watch(context.Context, metav1.ListOptions) (watch.Interface, error) {
	w := watch.NewRaceFreeFake()
	f.with(func() { f.watcher = w })
	return w, nil
}

func (f *fixture) track(existing string) {
	f.Track(f.t.Context(), f.pod, "tls", f.spec, func() []byte { return []byte(existing) })
	synctest.Wait()
}

func (f *fixture) sleep(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// send delivers an event about the latest request, with this status.
func (f *fixture) send(event watch.EventType, status certificatesv1.PodCertificateRequestStatus) {
	f.with(func() {
		request := f.latest.DeepCopy()
		request.ResourceVersion, request.Status = "2", status
		f.watcher.Action(event, request)
	})
	synctest.Wait()
}

func (f *fixture) refuse(condition string) {
	f.send(watch.Modified, certificatesv1.PodCertificateRequestStatus{Conditions: []metav1.Condition{{Type: condition, Reason: "Policy"}}})
}

// issue answers the latest request with a certificate for 24 hours, and returns that.
func (f *fixture) issue(refreshAfter time.Duration) string {
	var stub []byte
	f.with(func() { stub = f.latest.Spec.StubPKCS10Request })
	request, err := x509.ParseCertificateRequest(stub)
	must(f.t, err)
	must(f.t, request.CheckSignature())
	leaf := &x509.Certificate{NotBefore: time.Now(), NotAfter: time.Now().Add(24 * time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, leaf, leaf, request.PublicKey, ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)))
	must(f.t, err)
	chain := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	f.send(watch.Modified, certificatesv1.PodCertificateRequestStatus{
		Conditions: []metav1.Condition{{Type: "Issued"}}, CertificateChain: "a comment\n" + chain, BeginRefreshAt: new(metav1.NewTime(time.Now().Add(refreshAfter))),
	})
	return chain
}

// wantChain checks the chain that the pod gets, and returns its key.
func (f *fixture) wantChain(want string) string {
	f.t.Helper()
	key, chain, err := f.Get(f.t.Context(), f.pod.UID, "tls", f.spec)
	if err != nil || chain != want {
		f.t.Fatalf("got the chain %q (%v), want %q", chain, err, want)
	}
	return key
}

func (f *fixture) wantError(text string) {
	f.t.Helper()
	if _, _, err := f.Get(f.t.Context(), f.pod.UID, "tls", f.spec); !strings.Contains(fmt.Sprint(err), text) {
		f.t.Fatalf("got %v, want an error with %q", err, text)
	}
}

// want checks the source's state, the number of requests so far, and the reasons of the warnings.
func (f *fixture) want(state string, requests int, warnings ...string) {
	f.t.Helper()
	c := f.find(f.pod.UID, "tls", f.spec)
	f.mu.Lock()
	got := c.state(time.Now())
	f.mu.Unlock()
	f.with(func() { got = fmt.Sprintln(got, f.requests, f.warnings) })
	if want := fmt.Sprintln(state, requests, warnings); got != want {
		f.t.Fatalf("got %swant %s", got, want)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
