// Package apipods runs pods as a user does: it asks the API server, and learns the outcome from a watch.
package apipods

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"keelson/test/harness/lab"
)

const Namespace = "default"

// A Runner runs pods in Namespace.
type Runner struct {
	Cluster *lab.Cluster
	seen    cache.Store

	mu sync.Mutex
	// changes is closed when seen changes.
	changes chan struct{}
}

// Follow returns a Runner that works until ctx ends.
func Follow(ctx context.Context, cluster *lab.Cluster) (*Runner, error) {
	a := &Runner{Cluster: cluster, changes: make(chan struct{})}
	changed := func(any) {
		a.mu.Lock()
		defer a.mu.Unlock()
		close(a.changes)
		a.changes = make(chan struct{})
	}
	var informer cache.Controller
	a.seen, informer = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(cluster.Client.CoreV1().RESTClient(), "pods", Namespace, fields.Everything()),
		ObjectType:    &v1.Pod{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: changed, DeleteFunc: changed, UpdateFunc: func(_, pod any) { changed(pod) }},
	})
	go informer.RunWithContext(ctx)
	if !cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
		return nil, ctx.Err()
	}
	return a, nil
}

// Latest returns a pod as the watch last showed it, or nil.
func (a *Runner) Latest(pod *v1.Pod) *v1.Pod {
	item, _, _ := a.seen.GetByKey(Namespace + "/" + pod.Name) // a store in memory has no errors
	latest, _ := item.(*v1.Pod)
	return latest
}

// Await waits until something holds for each pod, which is nil if it does not exist.
func (a *Runner) Await(ctx context.Context, what string, pods []*v1.Pod, holds func(*v1.Pod) bool) error {
	for len(pods) > 0 {
		a.mu.Lock()
		changes := a.changes
		a.mu.Unlock()
		if holds(a.Latest(pods[0])) {
			pods = pods[1:]
			continue
		}
		select {
		case <-changes:
		case <-ctx.Done():
			return fmt.Errorf("wait for %s to be %s: %w", pods[0].Name, what, ctx.Err())
		}
	}
	return nil
}

func request(pods []*v1.Pod, send func(*v1.Pod) error) error {
	var group errgroup.Group
	for _, pod := range pods {
		group.Go(func() error { return send(pod) })
	}
	return group.Wait()
}

func (a *Runner) Start(ctx context.Context, pods ...*v1.Pod) error {
	if err := request(pods, func(pod *v1.Pod) error {
		_, err := a.Cluster.Client.CoreV1().Pods(Namespace).Create(ctx, pod, metav1.CreateOptions{})
		return err
	}); err != nil {
		return err
	}
	return a.Await(ctx, "Ready", pods, func(pod *v1.Pod) bool {
		return pod != nil && slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
			return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
		})
	})
}

func (a *Runner) AwaitExit(ctx context.Context, pod *v1.Pod) error {
	return a.Await(ctx, "terminated", []*v1.Pod{pod}, func(pod *v1.Pod) bool {
		return pod != nil && pod.Status.ContainerStatuses[0].State.Terminated != nil
	})
}

func (a *Runner) Remove(ctx context.Context, pods ...*v1.Pod) error {
	if err := request(pods, func(pod *v1.Pod) error {
		return a.Cluster.Client.CoreV1().Pods(Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{})
	}); err != nil {
		return err
	}
	return a.Await(ctx, "gone", pods, func(pod *v1.Pod) bool { return pod == nil })
}

// Sweep has nothing to do: an agent clears up by itself.
func (*Runner) Sweep(context.Context, ...*v1.Pod) error { return nil }

// Undisturbed fails unless each pod still runs its first container.
func (a *Runner) Undisturbed(pods []*v1.Pod) (err error) {
	for _, pod := range pods {
		if now := a.Latest(pod); now == nil || !now.Status.ContainerStatuses[0].Ready || now.Status.ContainerStatuses[0].RestartCount > 0 {
			err = errors.Join(err, fmt.Errorf("%s has not stayed Ready", pod.Name))
		}
	}
	return err
}
