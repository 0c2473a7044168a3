// Package podcert owns the keys and certificates of podCertificate volume sources: it asks signers for them with
// PodCertificateRequests, and renews them. It does the job of stock's pod certificate manager.
//
// A private key is only ever in this process and in its pod's volume, from which a later run reads it back.
package podcert

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	certificatesv1 "k8s.io/api/certificates/v1"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/steps"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	// firstWait is how long after Track a Get waits for the first certificate. A signer that answers in that
	// time costs the pod no failed mount and no warning.
	firstWait = 10 * time.Second
	// maxPerPod bounds the goroutines, watches and keys that one spec can ask for.
	maxPerPod = 64
)

// API is the API server's PodCertificateRequests.
type API interface {
	CreatePodCertificateRequest(ctx context.Context, request *certificatesv1.PodCertificateRequest, prove func() (kube.KeyProof, error)) (name string, err error)
	PodCertificateRequests(namespace string) kube.Source[*certificatesv1.PodCertificateRequestList]
}

// Options are the dependencies of a Store.
type Options struct {
	API            API
	ServiceAccount func(ctx context.Context, namespace, name string) (*v1.ServiceAccount, error)
	Node           func() *v1.Node
	// Changed is called when a pod has a new certificate, or a new reason to have none. It must not block.
	Changed func(types.UID)
	// Warn records a warning event.
	Warn func(pod *v1.Pod, reason, message string)
}

// A Store keeps a current certificate for each source that it tracks.
type Store struct {
	options Options
	// ctx ends when the store stops.
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	// rsaKeys admits one generation of an RSA key at a time, since each takes a core for up to seconds.
	rsaKeys *semaphore.Weighted

	mu   sync.Mutex
	pods map[types.UID]*trackedPod
}

type trackedPod struct {
	ctx    context.Context
	cancel context.CancelFunc
	// keys admits one of the pod's sources to rsaKeys, so that a pod with many delays another by one key at most.
	keys    *semaphore.Weighted
	sources map[sourceID]*source
}

// A sourceID identifies a source within its pod. No two sources of a volume have a path in common.
type sourceID struct{ volume, bundlePath, keyPath, chainPath string }

func idOf(volume string, spec *v1.PodCertificateProjection) sourceID {
	return sourceID{volume, spec.CredentialBundlePath, spec.KeyPath, spec.CertificateChainPath}
}

// A source is the state of one podCertificate source.
type source struct {
	pod     *v1.Pod
	volume  string
	spec    *v1.PodCertificateProjection
	keys    *semaphore.Weighted
	tracked time.Time
	// changed wakes the caller of Get. A volume has one operation at a time, so there is at most one.
	changed wake.Signal

	// Guarded by the store's mutex.
	progress
	awaited bool
}

// progress is how far a source has got.
type progress struct {
	// held is nil until the first certificate.
	held *credential
	// request names the PodCertificateRequest that the signer has yet to answer, or is "".
	request string
	// err is why the last attempt failed, and refusal the last answer of the signer if that was not a certificate.
	err     error
	refusal *refusal
}

// New returns a store that is ready for use.
func New(o Options) *Store {
	ctx, cancel := context.WithCancel(context.Background())
	return &Store{options: o, ctx: ctx, cancel: cancel, rsaKeys: semaphore.NewWeighted(1), pods: map[types.UID]*trackedPod{}}
}

// Run stops all requests and renewals when ctx ends.
func (s *Store) Run(ctx context.Context) error {
	<-ctx.Done()
	s.mu.Lock()
	s.cancel()
	s.mu.Unlock()
	s.running.Wait()
	return nil
}

// Track starts to keep a source's certificate until Forget, unless it already does. If existing returns a key with
// its chain, they serve until they are due for renewal. Of ctx, it uses only the list of failing writes.
func (s *Store) Track(ctx context.Context, pod *v1.Pod, volume string, spec *v1.PodCertificateProjection, existing func() []byte) {
	if s.find(pod.UID, volume, spec) != nil {
		return
	}
	c := &source{pod: pod, volume: volume, spec: spec, tracked: time.Now(), changed: wake.New()}
	if held, err := parseCredential(existing()); err == nil {
		// The signer's beginRefreshAt is gone with its request.
		held.refreshAt = refreshTime(held.halfLife(), held.notAfter, time.Now())
		c.held = held
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pods[pod.UID]
	if p == nil {
		p = &trackedPod{keys: semaphore.NewWeighted(1), sources: map[sourceID]*source{}}
		p.ctx, p.cancel = context.WithCancel(writes.With(s.ctx, writes.From(ctx)))
		s.pods[pod.UID] = p
	}
	if len(p.sources) >= maxPerPod {
		return
	}
	p.sources[idOf(volume, spec)], c.keys = c, p.keys
	if held := c.held; s.ctx.Err() == nil {
		s.running.Go(func() { s.maintain(p.ctx, c, held) })
	}
}

// Forget drops a pod's keys, and stops its requests and renewals.
func (s *Store) Forget(uid types.UID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pods[uid]; p != nil {
		p.cancel()
		delete(s.pods, uid)
	}
}

func (s *Store) find(uid types.UID, volume string, spec *v1.PodCertificateProjection) *source {
	s.mu.Lock()
	defer s.mu.Unlock()
	if p := s.pods[uid]; p != nil {
		return p.sources[idOf(volume, spec)]
	}
	return nil
}

// Get returns a source's latest key and chain in PEM, even if the certificate has expired. The error says what the
// first one waits for. Track must have been called.
func (s *Store) Get(ctx context.Context, uid types.UID, volume string, spec *v1.PodCertificateProjection) (key, chain string, err error) {
	c := s.find(uid, volume, spec)
	if c == nil {
		return "", "", fmt.Errorf("the pod has more than %d podCertificate sources", maxPerPod)
	}
	for {
		s.mu.Lock()
		now, left := c.progress, firstWait-time.Since(c.tracked)
		wait := now.held == nil && now.refusal == nil && left > 0 && ctx.Err() == nil
		c.awaited = wait
		s.mu.Unlock()
		if now.held != nil {
			return now.held.key, now.held.chain, nil
		}
		err := fmt.Errorf("no certificate from signer %q: %s", spec.SignerName, now.obstacle())
		if !wait {
			return "", "", err
		}
		steps.Report(ctx, "%v", err)
		wake.Sleep(ctx, left, c.changed)
	}
}

// obstacle says what keeps a source from its next certificate.
func (p progress) obstacle() string {
	switch {
	case p.request != "" && p.err != nil:
		return fmt.Sprintf("no answer to PodCertificateRequest %s has been seen, and watching it has failed: %v", p.request, p.err)
	case p.request != "":
		return fmt.Sprintf("the signer has not answered PodCertificateRequest %s", p.request)
	case p.err != nil:
		return p.err.Error()
	default:
		return "its key and PodCertificateRequest are being made"
	}
}

// update changes a source's progress, and tells the pod if Get would now give another result.
func (s *Store) update(c *source, change func(*progress)) {
	s.mu.Lock()
	before := c.progress
	change(&c.progress)
	// A caller of Get that is waiting gets the result directly. Waking the pod too would sync its volumes twice.
	tell := !c.awaited && (c.held != before.held || c.held == nil && c.request != before.request)
	s.mu.Unlock()
	if c.changed.Send(); tell {
		s.options.Changed(c.pod.UID)
	}
}
