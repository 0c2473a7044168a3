package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

// files maps paths in the machine to what they should hold. "|" parts the choices, where there are several.
type files map[string]string

// limit adds the settings of one cgroup. A limit of 0 is none.
func (want files) limit(dir string, requestMilliCPU, limitMilliCPU, limitMiB int64) files {
	shares := max(requestMilliCPU*1024/1000, 2)
	want[dir+"/cpu.weight"] = fmt.Sprint(1 + (shares-2)*9999/262142)
	if strings.HasSuffix(dir, ".scope") {
		// The runtime converts a container's shares, and runc has done so along a curve since 1.3.2.
		l := math.Log2(float64(shares))
		want[dir+"/cpu.weight"] += fmt.Sprint("|", math.Ceil(math.Pow(10, (l*l+125*l)/612-7.0/34)))
	}
	want[dir+"/cpu.max"], want[dir+"/memory.max"] = "max 100000", "max"
	if limitMilliCPU > 0 {
		want[dir+"/cpu.max"] = fmt.Sprint(limitMilliCPU*100, " 100000")
	}
	if limitMiB > 0 {
		want[dir+"/memory.max"] = fmt.Sprint(limitMiB * mebibyte)
	}
	return want
}

// limitPod adds the settings of a pod with one container, which are those of the container too.
func (want files) limitPod(pod *v1.Pod, requestMilliCPU, limitMilliCPU, limitMiB int64) files {
	want[slice(pod)+"/pids.max"] = "200"
	return want.limit(slice(pod), requestMilliCPU, limitMilliCPU, limitMiB).limit(scope(pod), requestMilliCPU, limitMilliCPU, limitMiB)
}

// check reports every file that holds something else.
func (f *fixture) check(when string, want files) {
	f.Helper()
	for _, name := range slices.Sorted(maps.Keys(want)) {
		got, err := vm.ReadFile(f.Ctx, name)
		if got = strings.TrimSpace(got); err != nil {
			f.Errorf("%s: %v", when, err)
		} else if !slices.Contains(strings.Split(want[name], "|"), got) {
			f.Errorf("%s, %s is %q, want %q", when, name, got, want[name])
		}
	}
}

// checkLasting also checks after a reload, at which systemd writes the limits that it knows over any others.
func (f *fixture) checkLasting(when string, want files) {
	f.Helper()
	f.check(when, want)
	// The second reload returns only when systemd has worked off the first.
	f.shell("systemctl daemon-reload; systemctl daemon-reload")
	f.check(when+" and after daemon-reload", want)
}

func TestEachClassGetsItsSliceLimitsAndOOMScore(t *testing.T) {
	f := begin(t)
	pods := f.start(
		newPod("guaranteed", labtest.Idle, guaranteed("600m", "96Mi")),
		newPod("burstable", labtest.Idle, burstable(amounts("200m", "64Mi"), amounts("800m", "128Mi"))),
		newPod("best-effort", labtest.Idle, bestEffort()))
	capacity := f.node().Status.Capacity.Memory().Value()
	f.check("at the start", files{
		f.process(pods[0]) + "/oom_score_adj":           "-997",
		f.process(pods[1]) + "/oom_score_adj":           fmt.Sprint(1000 - 1000*64*mebibyte/capacity),
		f.process(pods[2]) + "/oom_score_adj":           "1000",
		"/proc/" + f.unit("MainPID") + "/oom_score_adj": "-999",
	})

	want := files{}.limitPod(pods[0], 600, 600, 96).limitPod(pods[1], 200, 800, 128).limitPod(pods[2], 0, 0, 0)
	want.limit(path.Dir(slice(pods[1])), 200, 0, 0).limit(path.Dir(slice(pods[2])), 0, 0, 0).limit(kubepods, 1800, 0, 0)
	want[kubepods+"/memory.max"] = fmt.Sprint(capacity - 256*mebibyte)
	f.checkLasting("at the start", want)
	for _, pod := range pods {
		if state := f.shell(`systemctl show --value --property=ActiveState "$1"`, path.Base(slice(pod))); state != "active" {
			t.Errorf("systemd has the slice of pod %s as %q, want active", pod.Name, state)
		}
	}
}

func TestAContainerOverItsLimitIsOOMKilledAsAWhole(t *testing.T) {
	f := begin(t)
	// The kernel picks the child. The shell would go on, were it not for memory.oom.group.
	f.Create(newPod("greedy", "sleep 5; workload hold 256; sleep 5", guaranteed("1", "64Mi")))
	end := labtest.StatusOf(f.AwaitEnd("greedy", v1.PodFailed), "app").State.Terminated
	if end == nil || end.Reason != "OOMKilled" || end.ExitCode != 137 {
		t.Errorf("the container ended as %+v, want OOMKilled with code 137", end)
	}
}

func TestADeletedPodLeavesNoSlice(t *testing.T) {
	f := begin(t)
	pods := f.start(newPod("orderly", labtest.Idle, guaranteed("500m", "64Mi")), newPod("forced", labtest.Idle, bestEffort()))
	traces := func(pod *v1.Pod) (string, error) {
		const script = `systemctl list-units --all --no-legend --plain "$1"; find "$2" /run/systemd/transient -name "$1*"`
		return vm.Shell(f.Ctx, script, path.Base(slice(pod)), kubepods)
	}
	for _, pod := range pods {
		found, err := traces(pod)
		f.Must(errors.Join(err, labtest.Want(strings.Contains(found, slice(pod)), "the search misses the slice of a running pod: %q", found)))
	}
	f.Delete("orderly", 60)
	f.Delete("forced", 0)
	for _, pod := range pods {
		f.AwaitGone(pod.Name)
		f.eventually("the slice of pod "+pod.Name+" to go", func() error {
			found, err := traces(pod)
			return errors.Join(err, labtest.Want(found == "", "there is still:\n%s", found))
		})
	}
}

func TestAResizeChangesLimitsInPlace(t *testing.T) {
	f := begin(t)
	pod := newPod("elastic", labtest.Idle, burstable(amounts("200m", "64Mi"), amounts("600m", "128Mi")))
	pod.Spec.RestartPolicy = v1.RestartPolicyAlways
	pod = f.start(pod)[0]
	for _, to := range []struct {
		name                    string
		request, limit, memoryM int64
	}{{"growing", 500, 1200, 256}, {"shrinking", 100, 400, 96}} {
		want := burstable(amounts(fmt.Sprint(to.request, "m"), "64Mi"), amounts(fmt.Sprint(to.limit, "m"), fmt.Sprint(to.memoryM, "Mi")))
		resources, err := json.Marshal(want)
		f.Must(err)
		patch := fmt.Appendf(nil, `{"spec":{"containers":[{"name":"app","resources":%s}]}}`, resources)
		_, err = f.Pods.Patch(f.Ctx, pod.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}, "resize")
		f.Must(err)
		f.Await(pod.Name, "has finished "+to.name, func(p *v1.Pod) bool {
			got := labtest.StatusOf(p, "app").Resources
			return got != nil && got.Limits.Cpu().Equal(*want.Limits.Cpu()) && got.Limits.Memory().Equal(*want.Limits.Memory()) &&
				!labtest.HasCondition(p, v1.PodResizePending) && !labtest.HasCondition(p, v1.PodResizeInProgress)
		})
		f.checkLasting("after "+to.name, files{}.limitPod(pod, to.request, to.limit, to.memoryM))
	}
	f.AssertUndisturbed(pod)
}

func TestPodLevelResourcesBoundContainersThatHaveNone(t *testing.T) {
	f := begin(t)
	pod := newPod("shared", labtest.Idle, bestEffort())
	second := pod.Spec.Containers[0]
	second.Name, second.Resources = "second", burstable(amounts("100m", "32Mi"), amounts("500m", "64Mi"))
	pod.Spec.Containers = append(pod.Spec.Containers, second)
	pod.Spec.Resources = new(burstable(amounts("400m", "96Mi"), amounts("900m", "160Mi")))
	pod = f.start(pod)[0]

	want := files{}.limit(slice(pod), 400, 900, 160).limit(scope(pod), 0, 900, 160)
	delete(want, scope(pod)+"/cpu.weight") // it requests nothing of its own
	id := strings.TrimPrefix(labtest.StatusOf(pod, "second").ContainerID, "containerd://")
	f.checkLasting("at the start", want.limit(slice(pod)+"/cri-containerd-"+id+".scope", 100, 500, 64))
}

func TestOnlyBurstableContainersSwapAndByTheirRequest(t *testing.T) {
	f := begin(t)
	pods := f.start(
		newPod("burstable", "exec workload hold 48", burstable(amounts("100m", "512Mi"), nil)),
		newPod("guaranteed", labtest.Idle, guaranteed("600m", "96Mi")),
		newPod("best-effort", labtest.Idle, bestEffort()))
	f.check("with LimitedSwap", files{scope(pods[1]) + "/memory.swap.max": "0", scope(pods[2]) + "/memory.swap.max": "0"})

	node, swap := f.node(), f.number("/proc/meminfo", "SwapTotal:")*1024
	if got := node.Status.NodeInfo.Swap; got == nil || got.Capacity == nil || *got.Capacity != swap {
		t.Errorf("the Node gives its swap as %v, want %d bytes", got, swap)
	}
	const page = 4096
	share := 512 * mebibyte * swap / node.Status.Capacity.Memory().Value()
	if got := f.number(scope(pods[0])+"/memory.swap.max", ""); got < share-page || got > share+page {
		t.Fatalf("the burstable container may swap %d bytes, want %d", got, share)
	}

	f.awaitOutput(pods[0], "holding")
	f.eventually("the summary to show what is swapped out", func() error {
		f.shell(`echo 32M >"$1/memory.reclaim" || true`, scope(pods[0])) // it fails if it frees less
		swapped := f.number(scope(pods[0])+"/memory.swap.current", "")
		_, _, app, err := f.summary(pods[0])
		if err != nil || app.Swap == nil {
			return errors.Join(err, errors.New("the container has no swap figures"))
		}
		return errors.Join(labtest.Want(swapped > 8*mebibyte, "%d bytes are swapped out", swapped), near("swapUsageBytes", value(app.Swap.SwapUsageBytes), swapped))
	})
}

func TestAPodGetsItsHugePagesAndNoMore(t *testing.T) {
	f := begin(t)
	const pages v1.ResourceName = "hugepages-2Mi"
	if got := f.node().Status.Allocatable[pages]; got.Value() != 16*mebibyte {
		t.Fatalf("the Node has %s of %s, want 16Mi", &got, pages)
	}
	withPages := func(name, script string) *v1.Pod {
		resources := guaranteed("700m", "64Mi")
		resources.Requests[pages], resources.Limits[pages] = resource.MustParse("4Mi"), resource.MustParse("4Mi")
		return mount(newPod(name, script, resources), "/huge", v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{Medium: v1.StorageMediumHugePages}})
	}
	pods := f.start(withPages("within", "exec workload map 4 /huge/file"), newPod("without", labtest.Idle, bestEffort()))
	f.awaitOutput(pods[0], "holding")
	f.checkLasting("with 4Mi of huge pages in use", files{
		slice(pods[0]) + "/hugetlb.2MB.max":     fmt.Sprint(4 * mebibyte),
		slice(pods[0]) + "/hugetlb.2MB.current": fmt.Sprint(4 * mebibyte),
		slice(pods[1]) + "/hugetlb.2MB.max":     "0",
	})

	// The machine has 12Mi left, so only the pod's limit can refuse this.
	f.Create(withPages("beyond", "exec workload map 8 /huge/file"))
	f.AwaitEnd("beyond", v1.PodFailed)
	if log := f.Logs("beyond", v1.PodLogOptions{}); !strings.Contains(log, "cannot allocate memory") {
		t.Errorf("the pod that asked for too much printed %q, want a refusal", log)
	}
}
