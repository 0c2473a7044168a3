package config

import (
	"strings"
	"testing"
)

func TestOnlyAPinnedReleaseRefusesCgroupV1ByDefault(t *testing.T) {
	allowing := write(t, t.TempDir(), "c.yaml", header+"failCgroupV1: false")
	for line, want := range map[string]bool{
		"":                          false,
		"--version=v1.37.2-a.1":     false,
		"--kubernetes-release=1.34": false,
		"--kubernetes-release=1.35": true,
		"--kubernetes-release=1.37 --fail-cgroupv1=false": false,
		"--kubernetes-release=1.37 --config=" + allowing:  false,
	} {
		c, _ := load(t, strings.Fields(line)...)
		equal(t, line, *c.FailCgroupV1, want)
	}
}

func TestQOSReservedHoldsUnlessItsGateIsTurnedOff(t *testing.T) {
	for flag, want := range map[string]int{"": 1, "AllAlpha=false": 1, "QOSReserved=false": 0} {
		c, _ := load(t, "--qos-reserved=memory=50%", "--feature-gates="+flag)
		equal(t, flag, len(c.QOSReserved), want)
	}
}
