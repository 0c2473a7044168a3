package volumes

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/version"
)

const (
	redContext  = `context="system_u:object_r:container_file_t:s0:c1"`
	blueContext = `context="system_u:object_r:container_file_t:s0:c2"`
	red, blue   = "s0:c1", "s0:c2"
)

// newSELinuxCluster has a node that believes it has SELinux, and a driver that records its mount flags and applies none.
func newSELinuxCluster(t *testing.T, release version.Release) *cluster {
	c := newCluster(newFixture(t))
	c.edit(func() { c.settings.SELinuxMount, c.settings.RequiresRepublish = new(true), new(true) })
	c.gates.Current, c.fileContext = version.NewCurrent(release), "system_u:object_r:container_file_t:s0"
	c.boot()
	c.register()
	return c
}

func labelledPod(uid types.UID, level string) *v1.Pod {
	pod := claimPod(uid, 0)
	pod.Spec.SecurityContext.SELinuxOptions = &v1.SELinuxOptions{Level: level}
	return pod
}

func recursive(pod *v1.Pod) *v1.Pod {
	pod.Spec.SecurityContext.SELinuxChangePolicy = new(v1.SELinuxChangePolicyRecursive)
	return pod
}

// wantFlags checks that there was a Stage or a Publish since the last check, and that each had these flags.
func (c *cluster) wantFlags(want string) {
	c.t.Helper()
	c.edit(func() {
		if !slices.Equal(slices.Compact(c.flags), []string{want}) {
			c.t.Errorf("the mount flags were %q, want %q", c.flags, want)
		}
		c.flags = nil
	})
}

func (c *cluster) wantLabelMetrics(want ...string) {
	c.t.Helper()
	families, err := c.metrics.Gather()
	must(c.t, err)
	var got []string
	for _, family := range families {
		if name, ok := strings.CutPrefix(family.GetName(), "volume_manager_selinux_"); ok {
			series := family.GetMetric()[0]
			got = append(got, fmt.Sprint(name, " ", series.GetLabel()[0].GetValue(), " ", series.GetGauge().GetValue()))
		}
	}
	if !slices.Equal(got, want) {
		c.t.Errorf("the metrics are %q, want %q", got, want)
	}
}

func TestWhichVolumesAreMountedWithTheirPodsLabel(t *testing.T) {
	for name, row := range map[string]struct {
		release     version.Release
		mode        v1.PersistentVolumeAccessMode
		pod         *v1.Pod
		unsupported bool
		want        string
	}{
		"for one pod":            {36, v1.ReadWriteOncePod, labelledPod("a", red), false, redContext},
		"shared, before 1.37":    {36, v1.ReadWriteOnce, labelledPod("a", red), false, ""},
		"shared":                 {37, v1.ReadWriteMany, labelledPod("a", red), false, redContext},
		"the policy Recursive":   {37, v1.ReadWriteOncePod, recursive(labelledPod("a", red)), false, ""},
		"no level":               {37, v1.ReadWriteOnce, labelledPod("a", ""), false, ""},
		"a driver that does not": {37, v1.ReadWriteOnce, labelledPod("a", red), true, ""},
	} {
		t.Run(name, func(t *testing.T) {
			c := newSELinuxCluster(t, row.release)
			c.pv.Spec.AccessModes = []v1.PersistentVolumeAccessMode{row.mode}
			c.edit(func() { c.settings.SELinuxMount = new(!row.unsupported) })
			c.start(row.pod)
			c.wantFlags(row.want)
			c.wantClean("a")
		})
	}
}

func TestAPodWithAnotherLabelWaitsUntilTheVolumeIsFree(t *testing.T) {
	c := newSELinuxCluster(t, 37)
	c.start(labelledPod("a", red))
	c.start(labelledPod("same", red))
	c.wantFlags(redContext)
	c.wantFailure(labelledPod("b", blue), "conflicting SELinux labels of volume pv")
	c.wantFailure(recursive(labelledPod("c", red)), "conflicting SELinux labels of volume pv")
	c.wantLabelMetrics("volume_context_mismatch_errors_total RWO 2", "volumes_admitted_total RWO 1")
	for _, uid := range []types.UID{"a", "same", "c"} {
		must(t, c.RemovePodDir(uid))
	}
	c.start(labelledPod("b", blue))
	c.wantFlags(blueContext)
	c.wantCalls("Stage", "Publish", "Publish", "Unpublish", "Unpublish", "Unstage", "Stage", "Publish")
	c.wantClean("b")
}

// mixedPod has two containers that use its volume with different labels.
func mixedPod() *v1.Pod {
	mixed := labelledPod("mixed", red)
	second := mixed.Spec.Containers[0]
	second.Name, second.SecurityContext = "second", &v1.SecurityContext{SELinuxOptions: &v1.SELinuxOptions{Level: blue}}
	mixed.Spec.Containers = append(mixed.Spec.Containers, second)
	return mixed
}

func TestContainersWithDifferentLabelsAreRefusedAnyPersistentVolume(t *testing.T) {
	for name, change := range map[string]func(*cluster, *v1.Pod){
		"with the policy Recursive": func(_ *cluster, pod *v1.Pod) { recursive(pod) },
		"of a driver without seLinuxMount": func(c *cluster, _ *v1.Pod) {
			c.edit(func() { c.settings.SELinuxMount = nil })
		},
		"local": func(c *cluster, _ *v1.Pod) { c.bindLocal(c.t.TempDir()) },
		"hostPath": func(c *cluster, _ *v1.Pod) {
			c.pv.Spec.PersistentVolumeSource = v1.PersistentVolumeSource{HostPath: &v1.HostPathVolumeSource{Path: c.t.TempDir()}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, pod := newSELinuxCluster(t, 37), mixedPod()
			change(c, pod)
			c.wantFailure(pod, "conflicting SELinux labels by the pod's containers")
			c.wantLabelMetrics("pod_context_mismatch_errors_total RWO 1")

			// A pod that got the volume under an earlier release keeps it.
			c.gates.Current.Set(36)
			c.start(pod)
			c.gates.Current.Set(37)
			c.boot()
			c.register()
			c.start(pod)
			c.wantClean("mixed")
		})
	}
}

func TestWithoutSELinuxMountLabelsThatDifferAreOnlyCounted(t *testing.T) {
	c, mixed := newSELinuxCluster(t, 36), mixedPod()
	for _, pod := range []*v1.Pod{labelledPod("a", red), labelledPod("b", blue), mixed} {
		c.start(pod)
	}
	c.wantFlags("")
	c.wantLabelMetrics("pod_context_mismatch_warnings_total RWO 1", "volume_context_mismatch_warnings_total RWO 1", "volumes_admitted_total RWO 1")

	c.gates.Current.Set(37)
	c.resync(mixed)
	c.wantFlags("")
	c.wantClean("a", "b", "mixed")
	c.wantFailure(mixed, "conflicting SELinux labels by the pod's containers")
	c.wantFailure(labelledPod("quoted", `s0",ro,"`), "invalid SELinux label")
	c.wantClean("mixed", "quoted")
}

func TestAMountedVolumeKeepsItsContextWhenTheReleaseChanges(t *testing.T) {
	contextOf := map[version.Release]string{36: "", 37: redContext}
	for before, after := range map[version.Release]version.Release{36: 37, 37: 36} {
		for _, restarts := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s to %s, restart %t", before, after, restarts), func(t *testing.T) {
				c, first := newSELinuxCluster(t, before), labelledPod("first", red)
				c.start(first)
				first.Status.ContainerStatuses = []v1.ContainerStatus{{State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}}}
				if c.gates.Current.Set(after); restarts {
					c.boot()
					c.register()
					c.start(first)
				}
				c.resync(first)
				c.start(labelledPod("second", red))
				c.wantFailure(labelledPod("other", blue), "conflicting SELinux labels")
				c.wantFlags(contextOf[before])
				c.edit(func() {
					if slices.Contains(c.calls, "Unpublish") || slices.Contains(c.calls, "Unstage") {
						t.Errorf("the driver got %q", c.calls)
					}
				})
				c.wantClean("other", "first", "second")
				c.start(labelledPod("later", red))
				c.wantFlags(contextOf[after])
				c.wantClean("later")
			})
		}
	}
}
