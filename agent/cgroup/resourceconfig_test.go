package cgroup

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"
)

func podOf(t *testing.T, uid, spec string) *v1.Pod {
	t.Helper()
	pod := &v1.Pod{}
	must(t, yaml.UnmarshalStrict([]byte("{metadata: {uid: "+uid+"}, spec: {"+spec+"}}"), pod))
	return pod
}

// uses returns a container with these resources, as YAML.
func uses(requests, limits string) string {
	return "resources: {requests: {" + requests + "}, limits: {" + limits + "}}"
}

func TestPodLimits(t *testing.T) {
	const small = "cpu: 100m, memory: 1000"
	full := uses(small, small)
	for name, c := range map[string]struct {
		spec string
		want resourceConfig
	}{
		"best effort":         {"containers: [{}], overhead: {cpu: 1}", resourceConfig{shares: 2}},
		"guaranteed":          {"containers: [" + full + ", " + full + "]", resourceConfig{shares: 204, quota: 20000, memory: 2000}},
		"one has no limit":    {"containers: [" + full + ", " + uses("", "memory: 5") + "]", resourceConfig{shares: 102, memory: 1005}},
		"init has no limit":   {"initContainers: [{}], containers: [" + full + "]", resourceConfig{shares: 102}},
		"init is the largest": {"initContainers: [" + uses("cpu: 1", "cpu: 2, memory: 9") + "], containers: [" + full + "]", resourceConfig{shares: 1024, quota: 200000, memory: 1000}},
		"sidecar":             {"initContainers: [{restartPolicy: Always, " + full + "}], containers: [" + full + "]", resourceConfig{shares: 204, quota: 20000, memory: 2000}},
		"ephemeral":           {"ephemeralContainers: [{}], containers: [" + full + "]", resourceConfig{shares: 102, quota: 10000, memory: 1000}},
		"overhead":            {"overhead: {" + small + "}, containers: [" + full + "]", resourceConfig{shares: 204, quota: 20000, memory: 2000}},
		"pod level":           {uses("cpu: 1", "cpu: 2, memory: 5000") + ", containers: [{}, " + full + "]", resourceConfig{shares: 1024, quota: 200000, memory: 5000, memoryHigh: unlimited}},
		"kernel's minimums":   {"containers: [" + uses("cpu: 1m", "cpu: 1m") + "]", resourceConfig{shares: 2, quota: 1000}},
		"kernel's maximum":    {"containers: [" + uses("cpu: 300", "") + "]", resourceConfig{shares: 262144}},
		"huge pages":          {"containers: [" + uses("memory: 1, hugepages-2Mi: 4Mi", "") + "]", resourceConfig{shares: 2, hugePages: map[int64]int64{2 << 20: 4 << 20}}},
	} {
		t.Run(name, func(t *testing.T) {
			if c.want.quota != 0 {
				c.want.period = 100000
			}
			if got, _ := podConfig(podOf(t, "a", c.spec), Options{CPUCFSQuota: true, CPUCFSQuotaPeriod: defaultPeriod, PodPIDsLimit: -1}); !got.equal(c.want) {
				t.Errorf("got %+v, want %+v", got, c.want)
			}
		})
	}
}

func TestQuotaCanBeTurnedOff(t *testing.T) {
	got, _ := podConfig(podOf(t, "a", "containers: ["+uses("", "cpu: 1")+"]"), Options{CPUCFSQuotaPeriod: defaultPeriod})
	if s := settings(got, true, nil); len(s) != 2 || s[1].value != "max 100000" {
		t.Errorf("got %v", s)
	}
}

func TestWeight(t *testing.T) {
	for shares, want := range map[int64]int64{2: 1, 102: 4, 1024: 39, 262144: 10000} {
		if got := weight(shares); got != want {
			t.Errorf("%d shares: got %d, want %d", shares, got, want)
		}
	}
}

func TestPropertiesForSystemd(t *testing.T) {
	l := roundQuota(resourceConfig{shares: 1024, quota: 2500, period: 100000, memory: unlimited, pids: 7})
	for v2, want := range map[bool]string{
		false: "CPUShares=1024 MemoryLimit=18446744073709551615 CPUQuotaPerSecUSec=30000 TasksMax=7",
		true:  "CPUWeight=39 MemoryMax=18446744073709551615 CPUQuotaPerSecUSec=30000 TasksMax=7",
	} {
		var got []string
		for _, p := range properties(l, v2) {
			got = append(got, fmt.Sprintf("%s=%d", p.Name, p.Value.Value()))
		}
		if strings.Join(got, " ") != want {
			t.Errorf("got %v, want %s", got, want)
		}
	}
}
