package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"
	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"keelson/test/bench/scale/simulated"
)

const (
	namespace = "default"
	// senders is how many requests are in flight at once.
	senders = 8
)

// A wave is the pods that come or go together. Waves are of one size, so that the two
// nodes differ in how many pods they hold, and not in how far behind the API server falls.
type wave struct {
	name string
	pods int
}

func (b *bench) create(ctx context.Context, w wave) error {
	requests := v1.ResourceList{v1.ResourceCPU: resource.MustParse("1m"), v1.ResourceMemory: resource.MustParse("1Mi")}
	return b.send(ctx, w, "Ready", func(ctx context.Context, name string) error {
		_, err := b.client.CoreV1().Pods(namespace).Create(ctx, &v1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"wave": w.name}},
			Spec: v1.PodSpec{NodeName: b.node.Name, Containers: []v1.Container{{
				Name: "app", Image: simulated.Image, Resources: v1.ResourceRequirements{Requests: requests.DeepCopy()},
			}}},
		}, metav1.CreateOptions{})
		return err
	}, func(_ watch.EventType, pod *v1.Pod) bool {
		return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool { return c.Type == v1.PodReady && c.Status == v1.ConditionTrue })
	})
}

func (b *bench) remove(ctx context.Context, w wave) error {
	return b.send(ctx, w, "gone", func(ctx context.Context, name string) error {
		return b.client.CoreV1().Pods(namespace).Delete(ctx, name, metav1.DeleteOptions{})
	}, func(event watch.EventType, _ *v1.Pod) bool { return event == watch.Deleted })
}

// watch follows a wave's pods from now on. The API server ends a watch that falls behind in a burst, so it resumes.
func (b *bench) watch(ctx context.Context, w wave) (watch.Interface, error) {
	pods := cache.NewFilteredListWatchFromClient(b.client.CoreV1().RESTClient(), "pods", namespace, func(o *metav1.ListOptions) {
		o.LabelSelector = "wave=" + w.name
	})
	now, err := b.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return nil, err
	}
	return watchtools.NewRetryWatcherWithContext(ctx, now.ResourceVersion, pods)
}

// send makes a request for each pod of a wave, and waits until a watch has shown the outcome of each.
func (b *bench) send(ctx context.Context, w wave, goal string, request func(ctx context.Context, name string) error, reached func(watch.EventType, *v1.Pod) bool) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	changes, err := b.watch(ctx, w)
	if err != nil {
		return err
	}
	defer changes.Stop()
	// pending holds each pod as it was last seen.
	pending := map[string]*v1.Pod{}
	group.SetLimit(senders + 1)
	names := make([]string, w.pods)
	for i := range names {
		names[i] = fmt.Sprint(w.name, "-", i)
		pending[names[i]] = &v1.Pod{}
	}
	group.Go(func() error {
		for event := range changes.ResultChan() {
			switch pod, ok := event.Object.(*v1.Pod); {
			case event.Type == watch.Bookmark:
			case !ok:
				return apierrors.FromObject(event.Object)
			case reached(event.Type, pod):
				delete(pending, pod.Name)
			case pod.Status.Phase == v1.PodFailed && pod.DeletionTimestamp == nil:
				return fmt.Errorf("pod %s failed: %s: %s", pod.Name, pod.Status.Reason, pod.Status.Message)
			case pending[pod.Name] != nil:
				pending[pod.Name] = pod
			}
			if len(pending) == 0 {
				return nil
			}
		}
		return cmp.Or(ctx.Err(), errors.New("the watch ended"))
	})
	for _, name := range names {
		group.Go(func() error { return request(ctx, name) })
	}
	err = group.Wait()
	for name, pod := range pending {
		return fmt.Errorf("%d pods are not %s: %w\none is %s, with %s", len(pending), goal, err, name, &pod.Status)
	}
	return err
}
