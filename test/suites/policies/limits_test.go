package policies

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestReservationsAreEnforced(t *testing.T) {
	f := begin(t)
	f.On(node, `set -e; cd /sys/fs/cgroup; if [ -e cgroup.controllers ]; then mkdir -p daemons; else for d in cpu* memory pids; do mkdir -p $d/daemons; done; fi`)
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.Start(f.Ctx, agent(lab.Keelson, "enforceNodeAllocatable: [pods, kube-reserved]\nkubeReservedCgroup: /daemons\nqosReserved: {memory: 100%}\n")))
	f.Start(guaranteed("promised", "100m"))

	memory := func(cgroup string) int64 {
		limit, err := strconv.ParseInt(strings.Join(f.control(cgroup, "memory.limit_in_bytes", "memory.max"), " "), 10, 64)
		f.Must(err)
		return limit
	}
	if got := memory("*/daemons"); got != 100<<20 {
		t.Errorf("the daemons may use %d bytes, want 100Mi", got)
	}
	if got := f.control("*/daemons", "pids.max", "pids.max"); !slices.Equal(got, []string{"300"}) {
		t.Errorf("the daemons may have %q processes, want 300", got)
	}
	if got := f.control("*/daemons", "cpu.shares", "cpu.weight"); !slices.Equal(got, []string{"512"}) && !slices.Equal(got, []string{"20"}) {
		t.Errorf("the daemons weigh %q, want the 512 shares or the weight of 20 that 500m earns", got)
	}
	if all, burstable := memory("*/kubepods"), memory("*/kubepods/burstable"); all-burstable != 64<<20 {
		t.Errorf("all pods may use %d bytes and the Burstable ones %d, want 64Mi less", all, burstable)
	}
}

func TestAPodCannotPassItsPIDLimit(t *testing.T) {
	f := begin(t)
	pod := labtest.NewPod("forks", node, labtest.Shell("app", "for i in `seq 100`; do sleep 600 & done"))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	f.AwaitEnd(f.Create(pod).Name, v1.PodFailed)
	if logs := f.Logs(pod.Name, v1.PodLogOptions{}); !strings.Contains(logs, "fork") {
		t.Errorf("the pod logged %q, want a failure to fork", logs)
	}
}
