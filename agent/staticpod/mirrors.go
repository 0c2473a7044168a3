package staticpod

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	callTimeout       = 10 * time.Second
	initialRetryDelay = 500 * time.Millisecond
	maxRetryDelay     = 8 * time.Second
)

// podWriter is the part of one namespace's Pod API that this package uses.
type podWriter interface {
	Create(ctx context.Context, pod *v1.Pod, options metav1.CreateOptions) (*v1.Pod, error)
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// Mirrors creates and deletes mirror pods, which make static pods visible in the API.
type Mirrors struct {
	pods   func(namespace string) podWriter // nil without an API server
	node   func() *v1.Node
	wanted atomic.Pointer[[]mirrorChange]
	wake   wake.Signal
}

// A mirrorChange deletes a mirror pod, or creates one for a static pod.
type mirrorChange struct {
	pod    *v1.Pod
	delete bool
}

// An attempt is the retry state of one change. It is kept after a successful call too, until the pod watch shows the
// change, so that a change that is undone at once is repeated with back-off.
type attempt struct {
	backoff wait.Backoff
	// delay is the last step of backoff, and next is when it ends.
	delay time.Duration
	next  time.Time
	write writes.Write
}

// NewMirrors returns a Mirrors with nothing to do yet. With a nil client it never makes a request.
func NewMirrors(client *kube.Client, node func() *v1.Node) *Mirrors {
	m := &Mirrors{node: node, wake: wake.New()}
	if client != nil {
		m.pods = func(namespace string) podWriter { return client.Pods(namespace) }
	}
	return m
}

// Set supplies the static pods that are running or terminating, and this node's mirror pods in the API. It never
// blocks. The pods must not be modified afterwards.
func (m *Mirrors) Set(static, mirrors []*v1.Pod) {
	changes := planMirrors(static, mirrors)
	m.wanted.Store(&changes)
	m.wake.Send()
}

// planMirrors returns the next changes. An outdated mirror pod is only deleted. Its replacement is planned once the
// name is free.
func planMirrors(static, mirrors []*v1.Pod) []mirrorChange {
	var changes []mirrorChange
	for _, mirror := range mirrors {
		matches := func(pod *v1.Pod) bool {
			return podspec.Name(pod) == podspec.Name(mirror) && pod.Annotations[podspec.HashAnnotation] == mirror.Annotations[podspec.MirrorAnnotation]
		}
		if podspec.IsMirror(mirror) && (mirror.DeletionTimestamp != nil || !slices.ContainsFunc(static, matches)) {
			changes = append(changes, mirrorChange{pod: mirror, delete: true})
		}
	}
	for _, pod := range static {
		sameName := func(other *v1.Pod) bool { return podspec.Name(other) == podspec.Name(pod) }
		newer := func(other *v1.Pod) bool { return sameName(other) && seenAt(other).After(seenAt(pod)) }
		if pod.DeletionTimestamp == nil && !slices.ContainsFunc(mirrors, sameName) && !slices.ContainsFunc(static, newer) {
			changes = append(changes, mirrorChange{pod: pod})
		}
	}
	return changes
}

func seenAt(pod *v1.Pod) time.Time {
	seen, _ := time.Parse(seenFormat, pod.Annotations[podspec.SeenAnnotation]) // zero is the oldest
	return seen
}

// Run applies the changes until ctx ends.
func (m *Mirrors) Run(ctx context.Context) error {
	var attempts map[types.UID]attempt
	for {
		if wanted := m.wanted.Load(); wanted != nil && m.pods != nil {
			attempts = m.sync(ctx, *wanted, attempts)
		}
		delay := time.Duration(math.MaxInt64)
		for _, a := range attempts {
			delay = min(delay, time.Until(a.next))
		}
		if !wake.Sleep(ctx, delay, m.wake) {
			return nil
		}
	}
}

// sync applies the changes whose back-off has passed, and returns the new retry state.
func (m *Mirrors) sync(ctx context.Context, changes []mirrorChange, before map[types.UID]attempt) map[types.UID]attempt {
	after := map[types.UID]attempt{}
	for _, change := range changes {
		a, retry := before[change.pod.UID]
		if !retry {
			a.backoff = wake.Backoff(initialRetryDelay, maxRetryDelay)
			a.write = writes.Write{Target: writes.API, Kind: "mirror pod", Object: podspec.Name(change.pod).String()}
		}
		if !time.Now().Before(a.next) {
			err := m.apply(ctx, change)
			// These errors are normal at first, while the Node is being registered or the pod watch lags.
			if expected := a.delay < maxRetryDelay && (errors.Is(err, errNoNode) || apierrors.IsAlreadyExists(err)); !expected {
				writes.Report(ctx, a.write, err)
			}
			a.delay = a.backoff.Step()
			a.next = time.Now().Add(a.delay)
		}
		after[change.pod.UID] = a
	}
	for uid, a := range before {
		if _, wanted := after[uid]; !wanted {
			writes.Report(ctx, a.write, nil)
		}
	}
	return after
}

var errNoNode = errors.New("the Node is not registered yet")

func (m *Mirrors) apply(ctx context.Context, change mirrorChange) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	pod := change.pod
	if change.delete {
		err := m.pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
			GracePeriodSeconds: new(int64(0)), Preconditions: &metav1.Preconditions{UID: &pod.UID},
		})
		if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
			return nil
		}
		return err
	}
	node := m.node()
	if node.UID == "" {
		return errNoNode
	}
	_, err := m.pods(pod.Namespace).Create(ctx, mirrorOf(pod, node), metav1.CreateOptions{})
	return err
}

// DryRun creates the pod's mirror pod as a dry run, under a generated name, and returns it as admission has changed it.
func (m *Mirrors) DryRun(ctx context.Context, pod *v1.Pod) (*v1.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	dryRun := mirrorOf(pod, m.node())
	dryRun.Name, dryRun.GenerateName = "", pod.Name
	return m.pods(pod.Namespace).Create(ctx, dryRun, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
}

// mirrorOf returns a static pod's mirror pod. The Node owns it, so it is garbage collected with the Node.
func mirrorOf(pod *v1.Pod, node *v1.Node) *v1.Pod {
	mirror := &v1.Pod{Spec: pod.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: pod.Name, Namespace: pod.Namespace, Labels: pod.Labels, Annotations: maps.Clone(pod.Annotations),
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}},
	}}
	metav1.SetMetaDataAnnotation(&mirror.ObjectMeta, podspec.MirrorAnnotation, pod.Annotations[podspec.HashAnnotation])
	return mirror
}
