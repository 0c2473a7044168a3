package volumes

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestATokenGoesToTheOneUserWhoCouldNotReadIt(t *testing.T) {
	for name, c := range map[string]struct {
		mode int32
		edit func(*v1.PodSpec)
		want string
	}{
		"beside root":           {0o400, func(*v1.PodSpec) {}, "-r-------- 1000:0"},
		"beside an unset user":  {0o400, func(s *v1.PodSpec) { s.InitContainers[0].SecurityContext = nil }, "-r-------- 1000:0"},
		"outside root's group":  {0o440, func(s *v1.PodSpec) { s.SecurityContext.RunAsGroup = new(int64(5)) }, "-r--r----- 1000:0"},
		"in root's group":       {0o440, func(*v1.PodSpec) {}, "-r--r----- 0:0"},
		"readable by all":       {0o644, func(*v1.PodSpec) {}, "-rw-r--r-- 0:0"},
		"with an fsGroup":       {0o400, func(s *v1.PodSpec) { s.SecurityContext.FSGroup = new(int64(5)) }, "-rw-r----- 0:5"},
		"two users":             {0o400, func(s *v1.PodSpec) { s.InitContainers[0].SecurityContext.RunAsUser = new(int64(7)) }, "-r-------- 0:0"},
		"mounted by root alone": {0o400, func(s *v1.PodSpec) { s.Containers[0].VolumeMounts = nil }, "-r-------- 0:0"},
		"root would lose it":    {0o400, func(s *v1.PodSpec) { s.Containers, s.InitContainers = append(s.Containers, s.InitContainers...), nil }, "-r-------- 0:0"},
	} {
		t.Run(name, func(t *testing.T) {
			f, pod := newFixture(t), tokenPod()
			pod.Spec.Volumes[0].Projected.DefaultMode = &c.mode
			pod.Spec.Containers[0].SecurityContext = &v1.SecurityContext{RunAsUser: new(int64(1000))}
			pod.Spec.InitContainers = []v1.Container{{Name: "init", VolumeMounts: pod.Spec.Containers[0].VolumeMounts, SecurityContext: &v1.SecurityContext{
				RunAsUser: new(int64(0)), Capabilities: &v1.Capabilities{Drop: []v1.Capability{"ALL"}},
			}}}
			c.edit(&pod.Spec)
			_, err := f.Sync(t.Context(), pod)
			must(t, err)
			wantAccess(t, f.layout.volume("a", "kubernetes.io/projected", "data")+"/token", c.want)
		})
	}
}
