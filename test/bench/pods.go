package main

import (
	"context"
	"fmt"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/bench/floor"
	"keelson/test/lab"
)

// plainPod describes an ordinary pod, with its network and its token, that is bound to the node.
func (c *contender) plainPod() *v1.Pod {
	c.named++
	return &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprintf("%s-pod-%d", c.node.Name, c.named)},
		Spec:       v1.PodSpec{NodeName: c.node.Name, Containers: []v1.Container{{Name: "app", Image: lab.Pause}}},
	}
}

// slowPod has three init containers, and a web server that is probed as often as the API allows.
func (c *contender) slowPod() *v1.Pod {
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

func (c *contender) start(ctx context.Context, figure figure, pods ...*v1.Pod) error {
	return c.time(ctx, figure, func(ctx context.Context) error { return c.Start(ctx, pods...) })
}

func (c *contender) remove(ctx context.Context, figure figure, pods ...*v1.Pod) error {
	if err := c.time(ctx, figure, func(ctx context.Context) error { return c.Remove(ctx, pods...) }); err != nil {
		return err
	}
	return c.Sweep(ctx, pods...)
}

// live starts pods, and removes them.
func (c *contender) live(ctx context.Context, started, removed figure, pods ...*v1.Pod) error {
	if err := c.start(ctx, started, pods...); err != nil {
		return err
	}
	return c.remove(ctx, removed, pods...)
}

// spread calls do n times, after pauses that divide a beat evenly. Stock polls, and without them each
// sample would fall on the same point of its beat. The least pause lets the last pod's clean-up end.
func spread(ctx context.Context, n int, beat time.Duration, do func(pause func() error) error) error {
	for i := range n {
		if err := do(func() error { return sleep(ctx, 200*time.Millisecond+beat*time.Duration(i)/time.Duration(n)) }); err != nil {
			return err
		}
	}
	return nil
}

func (c *contender) timeLives(ctx context.Context, n int, started, removed figure, describe func() *v1.Pod) error {
	return spread(ctx, n, time.Second, func(pause func() error) error {
		if err := pause(); err != nil {
			return err
		}
		return c.live(ctx, started, removed, describe())
	})
}

func (c *contender) timeStarts(ctx context.Context) error {
	return c.timeLives(ctx, c.samples, start, deletion, c.plainPod)
}

// fewer is the number of samples for figures that take stock long.
func (c *contender) fewer() int { return max(c.samples/3, 1) }

func (c *contender) timeSlowStarts(ctx context.Context) error {
	return c.timeLives(ctx, c.fewer(), slowStart, none, c.slowPod)
}

// timeExits ends a container's process from outside, and times the news of it.
func (c *contender) timeExits(ctx context.Context) error {
	return spread(ctx, c.fewer(), time.Second, func(pause func() error) error {
		pod := c.plainPod()
		pod.Spec.RestartPolicy = v1.RestartPolicyNever
		if err := c.start(ctx, none, pod); err != nil {
			return err
		}
		pid, err := c.processOf(ctx, pod)
		if err == nil {
			err = pause()
		}
		if err != nil {
			return err
		}
		if err := c.time(ctx, exit, func(ctx context.Context) error {
			if err := syscall.Kill(pid, syscall.SIGTERM); err != nil {
				return err
			}
			return c.AwaitExit(ctx, pod)
		}); err != nil {
			return err
		}
		return c.remove(ctx, none, pod)
	})
}

// processOf finds the one process of a plain pod's container.
func (c *contender) processOf(ctx context.Context, pod *v1.Pod) (int, error) {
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
