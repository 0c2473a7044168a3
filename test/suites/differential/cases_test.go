package differential

import (
	"cmp"
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
)

//go:embed testdata/pods.yaml
var podsYAML string

// A podCase is one entry of testdata/pods.yaml.
type podCase struct {
	Name                string
	Labels, Annotations map[string]string
	Spec                v1.PodSpec
	// Report is a script for the first container, which runs once. Its output becomes the
	// termination message, so what a pod sees from inside is compared too.
	Report string
	// Since is the first minor release that has the case's feature on by default.
	Since uint
	// Scheduled lets the scheduler bind the pod, which waits for its claims.
	Scheduled bool
	// Then is done to the pod once it is Ready.
	Then *change

	// Want is the summary of the settled pod. Without it, a pod settles by turning Ready,
	// or by succeeding if it has a Report.
	Want string
	// Events are reasons to wait for as well.
	Events []string
	// Loops marks a pod that keeps passing through Want. The last such status counts as final.
	Loops bool
}

// A change deletes a pod or patches it.
type change struct {
	Delete      bool
	Subresource []string
	Patch       json.RawMessage
}

func parseCases(t *testing.T, text string) []podCase {
	t.Helper()
	var cases []podCase
	if err := yaml.UnmarshalStrict([]byte(text), &cases); err != nil {
		t.Fatalf("testdata/pods.yaml: %v", err)
	}
	return cases
}

// pod fills in what a case leaves out. A container is busybox and runs until it is stopped,
// or ends at once if it is an init container. Another image keeps its own command.
func (c podCase) pod(node string) *v1.Pod {
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: c.Name, Labels: c.Labels, Annotations: c.Annotations}, Spec: *c.Spec.DeepCopy()}
	spec := &pod.Spec
	if len(spec.Containers) == 0 {
		spec.Containers = []v1.Container{{}}
	}
	if c.Report != "" {
		spec.RestartPolicy = v1.RestartPolicyNever
		spec.Containers[0].Command = []string{"sh", "-ec", "exec >/dev/termination-log 2>&1; " + c.Report}
	}
	fill := func(container *v1.Container, name string, command ...string) {
		container.Name = cmp.Or(container.Name, name)
		if container.Image == "" && len(container.Command) == 0 {
			container.Command = command
		}
		container.Image = cmp.Or(container.Image, lab.Busybox)
	}
	for i := range spec.InitContainers {
		if container := &spec.InitContainers[i]; container.RestartPolicy == nil {
			fill(container, fmt.Sprint("init", i), "true")
		} else {
			fill(container, fmt.Sprint("sidecar", i), untilStopped()...)
		}
	}
	for i := range spec.Containers {
		fill(&spec.Containers[i], fmt.Sprint("app", i), untilStopped()...)
	}
	if c.Scheduled {
		spec.NodeSelector = map[string]string{v1.LabelHostname: node}
	} else {
		spec.NodeName = node
	}
	if c.Then != nil && c.Then.Delete {
		pod.Finalizers = []string{"example.com/keep-the-final-status"}
	}
	return pod
}

func untilStopped() []string { return []string{"sh", "-c", "trap 'exit 143' TERM; sleep 3600 & wait"} }

// reached reports whether a pod's status is the one that its case waits for.
func (c podCase) reached(pod *v1.Pod) bool {
	switch {
	case c.Want != "":
		return summary(pod, !c.Loops) == c.Want
	case c.Report != "":
		return pod.Status.Phase == v1.PodSucceeded
	default:
		return isReady(pod)
	}
}

func isReady(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c v1.PodCondition) bool {
		return c.Type == v1.PodReady && c.Status == v1.ConditionTrue
	})
}

// summary gives the phase, the reason if any, and a word for each container, init containers
// first: "ready", "running" or its reason, with "+1" for one restart.
func summary(pod *v1.Pod, restarts bool) string {
	status := pod.Status
	words := strings.Fields(string(status.Phase) + " " + status.Reason)
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses) {
		word := "running"
		switch {
		case c.State.Waiting != nil:
			word = c.State.Waiting.Reason
		case c.State.Terminated != nil:
			word = c.State.Terminated.Reason
		case c.Ready:
			word = "ready"
		}
		if restarts && c.RestartCount > 0 {
			word += fmt.Sprint("+", c.RestartCount)
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func TestPodsAreManyAndTheirMountsResolve(t *testing.T) {
	names := sets.New[string]()
	for _, c := range parseCases(t, podsYAML) {
		if names.Has(c.Name) {
			t.Errorf("two pods are named %s", c.Name)
		}
		names.Insert(c.Name)
		spec := c.pod("node").Spec
		for _, container := range slices.Concat(spec.InitContainers, spec.Containers) {
			for _, mount := range container.VolumeMounts {
				if !slices.ContainsFunc(spec.Volumes, func(v v1.Volume) bool { return v.Name == mount.Name }) {
					t.Errorf("%s has no volume %s", c.Name, mount.Name)
				}
			}
		}
	}
	if len(names) < 60 {
		t.Errorf("%d pods, want at least 60", len(names))
	}
}
