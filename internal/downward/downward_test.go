package downward

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func TestFieldSelectsAndFormats(t *testing.T) {
	pod := &v1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "web", Labels: map[string]string{"b": "2", "a": "x\n\"y\""}, Annotations: map[string]string{"x/y": "z"}},
		Status:     v1.PodStatus{PodIPs: []v1.PodIP{{IP: "10.0.0.2"}, {IP: "fd00::2"}}},
	}
	for path, want := range map[string]string{
		"metadata.name":               "web",
		"metadata.labels":             `a="x\n\"y\""` + "\n" + `b="2"`,
		"metadata.labels['absent']":   "",
		"metadata.annotations['x/y']": "z",
		"status.podIPs":               "10.0.0.2,fd00::2",
	} {
		if got, err := Field(pod, path); got != want || err != nil {
			t.Errorf("%s = %q, %v; want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"", "status.phase", "metadata.labels['open"} {
		if _, err := Field(pod, path); err == nil {
			t.Errorf("%q was accepted", path)
		}
	}
}

func TestResourceRoundsUpAndFallsBackToPodThenNode(t *testing.T) {
	q := resource.MustParse
	pod := &v1.Pod{Spec: v1.PodSpec{
		Resources: &v1.ResourceRequirements{Limits: v1.ResourceList{"memory": q("1Gi")}},
		Containers: []v1.Container{{Name: "app", Resources: v1.ResourceRequirements{
			Requests: v1.ResourceList{"cpu": q("250m")}, Limits: v1.ResourceList{"cpu": q("1250m")},
		}}},
	}}
	node := v1.ResourceList{"cpu": q("8"), "memory": q("16Gi"), "ephemeral-storage": q("10Gi"), "hugepages-2Mi": q("1Gi")}
	for _, c := range []struct{ container, resource, divisor, want string }{
		{"app", "limits.cpu", "0", "2"},
		{"app", "requests.cpu", "1m", "250"},
		{"app", "requests.memory", "1", "0"},
		{"app", "limits.memory", "1Mi", "1024"},
		{"app", "limits.ephemeral-storage", "1Gi", "10"},
		{"app", "limits.hugepages-2Mi", "1", "0"},
		{"app", "limits.gpu", "1", ""},
		{"absent", "limits.cpu", "1", ""},
	} {
		got, err := Resource(pod, c.container, &v1.ResourceFieldSelector{Resource: c.resource, Divisor: q(c.divisor)}, node)
		if got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}
