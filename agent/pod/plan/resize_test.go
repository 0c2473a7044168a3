package plan

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestASidecarOutlastsALaterContainerThatIsStillStarting(t *testing.T) {
	for _, test := range []struct {
		starting string
		want     []string
	}{
		{"app", nil},
		{"init", nil},
		{"side2", nil},
		{"side0", []string{"stop container side1"}},
	} {
		t.Run(test.starting, func(t *testing.T) {
			s := scene(v1.RestartPolicyAlways, "side0", "side1", "init", "side2", "app")
			s.run("side1")
			s.run(test.starting)
			start := Action{Kind: Start, Container: test.starting}
			s.Running[start.Key()], s.Gone = RunningAction{Action: start}, true
			expect(t, s, test.want...)

			s.Now = s.Now.Add(s.grace())
			expect(t, s, "stop container side1")
		})
	}
}

func TestUncertainResourcesAreActuatedAgain(t *testing.T) {
	for _, test := range []struct {
		name           string
		unsure, exited bool
		want           []string
	}{
		{"known", false, false, nil},
		{"in doubt", true, false, []string{"resize container app"}},
		{"ended", true, true, []string{"start container app"}},
	} {
		t.Run(test.name, func(t *testing.T) {
			s := scene(v1.RestartPolicyAlways, "app")
			// A doubt is no cause for a restart.
			s.Pod.Spec.Containers[0].ResizePolicy = []v1.ContainerResizePolicy{{ResourceName: v1.ResourceCPU, RestartPolicy: v1.RestartContainer}}
			s.edit(s.run("app").ID, func(n *LocalState) { n.ResourcesUncertain = test.unsure })
			if test.exited {
				s.exit("app", 0)
			}
			expect(t, s, test.want...)
		})
	}
}
