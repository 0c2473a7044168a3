package pressure

import (
	"slices"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

func TestPressureEvictsItsCauseAndClears(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		resource, script string
		condition        v1.NodeConditionType
	}{
		// It allocates as fast as it can, without end.
		{"memory", "exec tail /dev/zero", v1.NodeMemoryPressure},
		{"ephemeral-storage", then("fallocate -l 350M /large"), v1.NodeDiskPressure},
		{"inodes", then("cd /scratch && seq 10000 | xargs touch"), v1.NodeDiskPressure},
		{"pids", "for i in $(seq 450); do sleep 3600 & done; wait", v1.NodePIDPressure},
	} {
		t.Run(test.resource, func(t *testing.T) {
			f := begin(t, usual)
			f.Create(f.pod("hog", test.script))
			f.awaitCondition(test.condition, v1.ConditionTrue)
			f.Create(f.pod("late", labtest.Idle))
			f.awaitEviction("late", "The node had condition", string(test.condition))

			hog := f.awaitEviction("hog", "The node was low on resource: "+test.resource+". Threshold quantity: ", "This pod was chosen because")
			if !slices.ContainsFunc(hog.Status.Conditions, func(c v1.PodCondition) bool {
				return c.Type == v1.DisruptionTarget && c.Status == v1.ConditionTrue && c.Reason == v1.PodReasonTerminationByKubelet
			}) {
				f.Errorf("the evicted pod is no DisruptionTarget: %v", hog.Status.Conditions)
			}
			if s := labtest.StatusOf(hog, "app"); s.RestartCount > 0 || s.State.Terminated != nil && s.State.Terminated.Reason == "OOMKilled" {
				f.Errorf("the kernel got there first: %+v", s)
			}
			if got := f.AwaitEvent("hog", "Evicted", "low on resource").Annotations; got["starved_resource"] != test.resource {
				f.Errorf("the event's annotations are %v", got)
			}
			f.Eventually("the node's event", func() error {
				events, err := f.Client.CoreV1().Events("").List(f.Ctx, metav1.ListOptions{FieldSelector: "reason=EvictionThresholdMet,involvedObject.name=" + f.node.Name})
				f.Must(err)
				return labtest.Want(slices.ContainsFunc(events.Items, func(e v1.Event) bool { return e.Message == "Attempting to reclaim "+test.resource }), "there are %v", events.Items)
			})

			f.awaitCondition(test.condition, v1.ConditionFalse)
			f.Start(f.pod("afterwards", labtest.Idle))
			f.assertSpared()
		})
	}
}

func TestPageCacheEvictsNobody(t *testing.T) {
	f := begin(t, usual)
	// Holes take no disk, and fill the cache like any other page. Pages that are read again turn
	// active. The second file brings usage to the node's limit, where no usage alarm can ring.
	// It can also push the first off the active list, so that one is read again.
	reader := f.Start(f.pod("reader", then(`cd /scratch && truncate -s 1000M hot && truncate -s 1200M cold &&
		for file in hot hot cold hot hot; do dd if=$file of=/dev/null bs=1M || exit 1; done && echo filled`)))
	f.Eventually("the cache to fill", func() error {
		log := f.Logs(reader.Name, v1.PodLogOptions{})
		return labtest.Want(strings.Contains(log, "filled"), "the pod says %q", log)
	})
	used, err := f.node.WorkingSet()
	f.Must(err)
	f.Must(labtest.Want(used > memoryLine, "a working set of %d MiB does not cross the threshold, so this shows nothing", used/mi))
	f.Throughout(3*time.Second, func() error { return f.hasCondition(v1.NodeMemoryPressure, v1.ConditionFalse) })

	// Real use that displaces the cache is noticed, and laid at the right door.
	f.Create(f.pod("hog", hold(600)))
	f.awaitEviction("hog", "The node was low on resource: memory")
	f.awaitCondition(v1.NodeMemoryPressure, v1.ConditionTrue)
	f.awaitCondition(v1.NodeMemoryPressure, v1.ConditionFalse)
	f.assertSpared(reader)
}

func TestSoftThresholdGivesGraceAndSurvivesARestart(t *testing.T) {
	const soft = `
evictionSoft: {memory.available: 1536Mi}
evictionSoftGracePeriod: {memory.available: 4s}
evictionMaxPodGracePeriod: 30
`
	f := begin(t, soft+"evictionPressureTransitionPeriod: 10s")
	created := time.Now()
	f.Create(f.pod("hog", hold(600)))
	hog := f.awaitEviction("hog", "The node was low on resource: memory", "soft threshold for over 4s")
	if took := time.Since(created); took < 4*time.Second {
		f.Errorf("evicted after %s, within the grace period", took)
	}
	if end := labtest.StatusOf(hog, "app").State.Terminated; end == nil || end.ExitCode != 0 {
		f.Errorf("the pod was not left to stop by itself: %+v", end)
	}

	f.Must(f.node.Kill(f.Ctx))
	f.Must(f.hasCondition(v1.NodeMemoryPressure, v1.ConditionTrue))
	f.start(soft + "evictionPressureTransitionPeriod: 6s")
	restarted := time.Now()
	f.awaitCondition(v1.NodeMemoryPressure, v1.ConditionFalse)
	if took := time.Since(restarted); took < 5*time.Second {
		f.Errorf("the condition cleared %s after a restart, within the transition period", took)
	}
	f.assertSpared()
}

func TestStorageLimits(t *testing.T) {
	f := begin(t, usual)
	limit := resource.MustParse("5Mi")
	limited := func(name, work string) *v1.Pod {
		pod := f.pod(name, then(work))
		pod.Spec.Containers[0].Resources.Limits = v1.ResourceList{v1.ResourceEphemeralStorage: limit}
		return pod
	}
	volume := f.pod("volume", then("fallocate -l 8M /scratch/file"))
	volume.Spec.Volumes[0].EmptyDir.SizeLimit = &limit
	// A second container lifts the pod's limit to 10Mi.
	container := limited("container", "fallocate -l 8M /file")
	other := labtest.Shell("other", labtest.Idle)
	other.Resources = container.Spec.Containers[0].Resources
	container.Spec.Containers = append(container.Spec.Containers, other)
	within := f.Start(limited("within", "fallocate -l 1M /file && fallocate -l 1M /scratch/file"))
	for _, pod := range []*v1.Pod{volume, container, limited("pod", "fallocate -l 8M /scratch/file")} {
		f.Create(pod)
	}
	for name, message := range map[string]string{
		"volume":    `Usage of EmptyDir volume "scratch" exceeds the limit "5Mi"`,
		"container": `Container app exceeded its local ephemeral storage limit "5Mi"`,
		"pod":       "Pod ephemeral local storage usage exceeds the total limit of containers 5Mi",
	} {
		if labtest.HasCondition(f.awaitEviction(name, message), v1.DisruptionTarget) {
			f.Errorf("pod %s broke its own limit, and yet is a DisruptionTarget", name)
		}
	}
	f.Must(f.hasCondition(v1.NodeDiskPressure, v1.ConditionFalse))
	f.assertSpared(within)
}
