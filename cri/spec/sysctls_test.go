package spec

import (
	"maps"
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestDefaultSysctlsApplyOnlyInAPodsOwnNamespaces(t *testing.T) {
	defaults := map[string]string{"net/core/somaxconn": "1", "kernel.domainname": "2", "kernel.shmmax": "3", "user.max_pid_namespaces": "4"}
	own := &v1.PodSecurityContext{Sysctls: []v1.Sysctl{{Name: "net.core.somaxconn", Value: "own"}}}
	for name, test := range map[string]struct {
		spec v1.PodSpec
		want map[string]string
	}{
		"plain":        {v1.PodSpec{}, map[string]string{"net.core.somaxconn": "1", "kernel.domainname": "2", "kernel.shmmax": "3"}},
		"host network": {v1.PodSpec{HostNetwork: true}, map[string]string{"kernel.shmmax": "3"}},
		"own value":    {v1.PodSpec{HostIPC: true, SecurityContext: own}, map[string]string{"net.core.somaxconn": "own", "kernel.domainname": "2"}},
		"own users":    {v1.PodSpec{HostNetwork: true, HostIPC: true, HostUsers: new(false)}, map[string]string{"user.max_pid_namespaces": "4"}},
	} {
		if got := sysctls(defaults, &v1.Pod{Spec: test.spec}); !maps.Equal(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}
