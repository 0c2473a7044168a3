package main

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/bench/floor"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// plainPod describes an ordinary pod, with its network and its token, that is bound to the node.
func (c *candidate) plainPod() *v1.Pod {
	c.named++
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s-pod-%d", c.node.Name, c.named)},
		Spec:       v1.PodSpec{NodeName: c.node.Name, Containers: []v1.Container{{Name: "app", Image: lab.Pause}}},
	}
}

// slowPod has three init containers, and a web server that is probed as often as the API allows.
func (c *candidate) slowPod() *v1.Pod {
	pod := c.plainPod()
	for _, name := range []string{"first", "second", "third"} {
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, v1.Container{Name: name, Image: lab.Busybox, Command: []string{"true"}})
	}
	pod.Spec.Containers[0] = v1.Container{
		Name: "app", Image: lab.Busybox, Command: []string{"sh", "-c", "trap exit TERM; httpd -f -p 8080 -h /etc & wait"},
		ReadinessProbe: &v1.Probe{PeriodSeconds: 1, ProbeHandler: v1.ProbeHandler{HTTPGet: &v1.HTTPGetAction{Path: "/hosts", Port: intstr.FromInt32(8080)}}},
	}
	return pod
}

func (c *candidate) start(ctx context.Context, figure figure, pods ...*v1.Pod) error {
	return c.time(ctx, figure, func(ctx context.Context) error { return c.Start(ctx, pods...) })
}

func (c *candidate) remove(ctx context.Context, figure figure, pods ...*v1.Pod) error {
	if err := c.time(ctx, figure, func(ctx context.Context) error { return c.Remove(ctx, pods...) }); err != nil {
		return err
	}
	return c.Sweep(ctx, pods...)
}

// startAndRemove starts pods, and removes them.
func (c *candidate) startAndRemove(ctx context.Context, started, removed figure, pods ...*v1.Pod) error {
	if err := c.start(ctx, started, pods...); err != nil {
		return err
	}
	return c.remove(ctx, removed, pods...)
}

// spread calls do for each pod, after pauses that divide a beat evenly. Stock polls, and without them each
// sample would fall on the same point of its beat. The least pause lets the work on the last pod end.
func spread(ctx context.Context, pods []*v1.Pod, beat time.Duration, do func(*v1.Pod) error) error {
	for i, pod := range pods {
		if err := labtest.Sleep(ctx, 200*time.Millisecond+beat*time.Duration(i)/time.Duration(len(pods))); err != nil {
			return err
		}
		if err := do(pod); err != nil {
			return err
		}
	}
	return nil
}

func several(n int, describe func() *v1.Pod) []*v1.Pod {
	pods := make([]*v1.Pod, n)
	for i := range pods {
		pods[i] = describe()
	}
	return pods
}

// timeStartsAndRemovals starts pods one at a time, and then removes them one at a time. A pod that is deleted as soon
// as it is Ready costs stock a further beat, which one that has run for a while does not.
func (c *candidate) timeStartsAndRemovals(ctx context.Context, started, removed figure, pods []*v1.Pod) error {
	if err := spread(ctx, pods, time.Second, func(pod *v1.Pod) error { return c.start(ctx, started, pod) }); err != nil {
		return err
	}
	if removed == none {
		return c.remove(ctx, none, pods...)
	}
	return spread(ctx, pods, time.Second, func(pod *v1.Pod) error { return c.remove(ctx, removed, pod) })
}

func (c *candidate) timeStarts(ctx context.Context) error {
	return c.timeStartsAndRemovals(ctx, start, deletion, several(c.samples, c.plainPod))
}

// fewer is the number of samples for figures that take stock long.
func (c *candidate) fewer() int { return max(c.samples/3, 1) }

func (c *candidate) timeSlowStarts(ctx context.Context) error {
	return c.timeStartsAndRemovals(ctx, slowStart, none, several(c.fewer(), c.slowPod))
}

// timeExits ends containers' processes from outside, and times the news of each.
func (c *candidate) timeExits(ctx context.Context) error {
	pods, pids := several(c.fewer(), c.plainPod), map[*v1.Pod]int{}
	for _, pod := range pods {
		pod.Spec.RestartPolicy = v1.RestartPolicyNever
	}
	err := errors.Join(c.start(ctx, none, pods...), labtest.Sleep(ctx, settle))
	for _, pod := range pods {
		if err == nil {
			pids[pod], err = c.processOf(ctx, pod)
		}
	}
	if err != nil {
		return err
	}
	if err := spread(ctx, pods, time.Second, func(pod *v1.Pod) error {
		return c.time(ctx, exit, func(ctx context.Context) error {
			if err := syscall.Kill(pids[pod], syscall.SIGTERM); err != nil {
				return err
			}
			return c.AwaitExit(ctx, pod)
		})
	}); err != nil {
		return err
	}
	return c.remove(ctx, none, pods...)
}

// processOf finds the one process of a plain pod's container.
func (c *candidate) processOf(ctx context.Context, pod *v1.Pod) (int, error) {
	listed, err := c.runtime.ListContainers(ctx, &rt.ListContainersRequest{Filter: &rt.ContainerFilter{LabelSelector: map[string]string{floor.PodNameLabel: pod.Name}}})
	if err != nil {
		return 0, err
	}
	var pids []int
	for _, container := range listed.GetContainers() {
		pids = append(pids, processes(func(pid int) bool { return procHas(pid, "cgroup", container.GetId()) })...)
	}
	if len(pids) != 1 {
		return 0, fmt.Errorf("%s has %d processes, want 1", pod.Name, len(pids))
	}
	return pids[0], nil
}
