package staticpod

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/podspec"
	"keelson/internal/wake"
	"keelson/internal/writes"
)

const (
	callTimeout = 10 * time.Second
	firstRetry  = 500 * time.Millisecond
	lastRetry   = 8 * time.Second
)

// podWriter is the API's pods in one namespace.
type podWriter interface {
	Create(ctx context.Context, pod *v1.Pod, options metav1.CreateOptions) (*v1.Pod, error)
	Delete(ctx context.Context, name string, options metav1.DeleteOptions) error
}

// Mirrors keeps a copy of each static pod in the API, where users can see it.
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

// An attempt is the history of one change. Success does not end it: only the
// watch can say that the change took, and was not undone at once.
type attempt struct {
	next  time.Time
	pause time.Duration
	write writes.Write
}

// NewMirrors prepares to keep mirror pods. With a nil client it does nothing.
func NewMirrors(client *kube.Client, node func() *v1.Node) *Mirrors {
	m := &Mirrors{node: node, wake: wake.New()}
	if client != nil {
		m.pods = func(namespace string) podWriter { return client.Pods(namespace) }
	}
	return m
}

// Set gives the static pods that run or are still stopping, and this node's
// mirror pods in the API. It never blocks. Nobody may modify the pods afterwards.
func (m *Mirrors) Set(static, mirrors []*v1.Pod) {
	changes := planMirrors(static, mirrors)
	m.wanted.Store(&changes)
	m.wake.Send()
}

// planMirrors returns what to do next. An outdated mirror is only deleted; its
// successor is planned once the name is free.
func planMirrors(static, mirrors []*v1.Pod) []mirrorChange {
	var changes []mirrorChange
	for _, mirror := range mirrors {
		shows := func(pod *v1.Pod) bool {
			return keyOf(pod) == keyOf(mirror) && pod.Annotations[podspec.HashAnnotation] == mirror.Annotations[podspec.MirrorAnnotation]
		}
		if podspec.IsMirror(mirror) && (mirror.DeletionTimestamp != nil || !slices.ContainsFunc(static, shows)) {
			changes = append(changes, mirrorChange{pod: mirror, delete: true})
		}
	}
	for _, pod := range static {
		namesake := func(other *v1.Pod) bool { return keyOf(other) == keyOf(pod) }
		newer := func(other *v1.Pod) bool { return namesake(other) && seenAt(other).After(seenAt(pod)) }
		if pod.DeletionTimestamp == nil && !slices.ContainsFunc(mirrors, namesake) && !slices.ContainsFunc(static, newer) {
			changes = append(changes, mirrorChange{pod: pod})
		}
	}
	return changes
}

func seenAt(pod *v1.Pod) time.Time {
	seen, _ := time.Parse(seenFormat, pod.Annotations[podspec.SeenAnnotation]) // zero is the oldest
	return seen
}

// Run makes the changes until ctx ends.
func (m *Mirrors) Run(ctx context.Context) error {
	attempts := map[types.UID]attempt{}
	for {
		var retry <-chan time.Time
		if wanted := m.wanted.Load(); wanted != nil && m.pods != nil {
			attempts = m.try(ctx, *wanted, attempts)
		}
		if len(attempts) > 0 {
			first := slices.MinFunc(slices.Collect(maps.Values(attempts)), func(a, b attempt) int { return a.next.Compare(b.next) })
			retry = time.After(time.Until(first.next))
		}
		select {
		case <-m.wake:
		case <-retry:
		case <-ctx.Done():
			return nil
		}
	}
}

// try makes the changes that are due.
func (m *Mirrors) try(ctx context.Context, changes []mirrorChange, before map[types.UID]attempt) map[types.UID]attempt {
	after := map[types.UID]attempt{}
	for _, change := range changes {
		a := before[change.pod.UID]
		if !time.Now().Before(a.next) {
			err := m.apply(ctx, change)
			// The first refusals are usual: the Node is being registered, or the watch lags.
			early := a.pause < lastRetry && (errors.Is(err, errNoNode) || apierrors.IsAlreadyExists(err))
			if a.write = (writes.Write{Target: writes.API, Kind: "mirror pod", Object: keyOf(change.pod).String()}); !early {
				writes.Report(ctx, a.write, err)
			}
			a.pause = min(max(2*a.pause, firstRetry), lastRetry)
			a.next = time.Now().Add(a.pause)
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

// Admit has the API server admit a mirror of the pod, under another name, and store nothing.
func (m *Mirrors) Admit(ctx context.Context, pod *v1.Pod) (*v1.Pod, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	trial := mirrorOf(pod, m.node())
	trial.Name, trial.GenerateName = "", pod.Name
	return m.pods(pod.Namespace).Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
}

// mirrorOf returns a static pod's copy. The Node owns it, so it goes when the Node does.
func mirrorOf(pod *v1.Pod, node *v1.Node) *v1.Pod {
	mirror := &v1.Pod{Spec: pod.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: pod.Name, Namespace: pod.Namespace, Labels: pod.Labels, Annotations: maps.Clone(pod.Annotations),
		OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}},
	}}
	metav1.SetMetaDataAnnotation(&mirror.ObjectMeta, podspec.MirrorAnnotation, pod.Annotations[podspec.HashAnnotation])
	return mirror
}
