package gates

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"keelson/internal/version"
)

func given(t *testing.T, flag string) (gates map[string]bool) {
	t.Helper()
	if err := Parse(flag, &gates); err != nil {
		t.Fatal(err)
	}
	return gates
}

func TestEveryLineOfTheTableIsWhole(t *testing.T) {
	const one = `1\.\d+ (alpha|beta|stable|deprecated|removed) (on|off)`
	line := regexp.MustCompile(`^(#.*|[\w ]*|\w+ +\| (kubelet|proxy|both) +\| (` + one + `(, ` + one + `)*) +\| ` +
		`(honoured|((on|off) )?ignored|(on|off) (warns|stops)( with \w+)?: .+))\n$`)
	rows := 0
	for text := range strings.Lines(text) {
		match := line.FindStringSubmatch(text)
		if match == nil {
			t.Fatalf("malformed: %s", text)
		} else if match[3] == "" {
			continue
		}
		rows++
		stages := table()[strings.Fields(text)[0]].stages
		if len(stages) != strings.Count(match[3], ",")+1 || !slices.IsSortedFunc(stages, func(a, b stage) int { return int(a.since - b.since) }) {
			t.Errorf("its releases are out of order, or not served: %s", text)
		}
	}
	names := slices.AppendSeq(otherGates(), maps.Keys(table()))
	if slices.Sort(names); len(slices.Compact(names)) != rows+len(otherGates()) {
		t.Error("a gate is listed twice")
	}
}

func TestAGateFollowsTheReleaseUnlessItIsSet(t *testing.T) {
	for _, test := range []struct{ gate, flag, on, turnedOff string }{
		{"MemoryQoS", "", "---+", "----"},
		{"MemoryQoS", "MemoryQoS=true,AllAlpha=false", "++++", "----"},
		{"MemoryQoS", "MemoryQoS=false", "----", "++++"},
		{"MemoryQoS", "AllAlpha=true", "++++", "----"},
		{"MemoryQoS", "AllAlpha=false", "---+", "----"},
		{"MemoryQoS", "AllBeta=false", "----", "---+"},
		{"PodsAPI", "AllAlpha=true", "--++", "----"},
		{"ImageVolume", "AllBeta=false", "--++", "-+--"},
		{"SidecarContainers", "", "++++", "----"},
		{"ExecProbeTimeout", "ExecProbeTimeout=false", "----", "++++"},
	} {
		set := Set{Given: given(t, test.flag), Current: version.NewCurrent(34)}
		for i := range test.on {
			set.Current.Set(version.Release(34 + i))
			if on, off := set.On(test.gate), set.TurnedOff(test.gate); on != (test.on[i] == '+') || off != (test.turnedOff[i] == '+') {
				t.Errorf("%s in 1.%d with %q: on is %t, and turned off is %t", test.gate, 34+i, test.flag, on, off)
			}
		}
	}
}

func TestAGateIsCheckedByWhatItChanges(t *testing.T) {
	for _, test := range []struct {
		half                           Half
		gates, inUse, warning, refusal string
	}{
		{Kubelet, "RotateKubeletServerCertificate=true, MemoryQoS=false,HPAScaleToZero=true,ImageVolume=true,SidecarContainers=true", "", "", ""},
		{Kubelet, "KubeletPSI=false", "", "", "featureGates.KubeletPSI=false is not supported"},
		{Proxy, "KubeletPSI=false", "", "", ""},
		{Kubelet, "TopologyAwareHints=false", "", "", ""},
		{Proxy, "TopologyAwareHints=false", "", "", "TopologyAwareHints"},
		{Kubelet, "DisableCPUQuotaWithExclusiveCPUs=false", "", "", ""},
		{Kubelet, "DisableCPUQuotaWithExclusiveCPUs=false", "cpuManagerPolicy", "", "DisableCPUQuotaWithExclusiveCPUs"},
		{Kubelet, "ContainerStopSignals=true", "", "stopSignal is refused", ""},
		{Kubelet, "Theirs=true,EventedPLEG=true,=false", "", `EventedPLEG=true, "" (unknown), "Theirs" (unknown)`, ""},
		{Kubelet, "AllAlpha=false", "", "", ""},
		{Proxy, "AllAlpha=true,AllBeta=true", "", "", ""},
		{Kubelet, "AllBeta=false", "", "", "AllBeta=false sets KubeletPSI"},
		{Proxy, "AllAlpha=true,KubeProxyNFTablesLocalhostNodePorts=false", "localhost", "", ""},
		{Proxy, "AllAlpha=true", "localhost", "", "AllAlpha=true sets KubeProxyNFTablesLocalhostNodePorts"},
	} {
		warnings, err := Check(test.half, given(t, test.gates), map[string]bool{test.inUse: true}, func(field string) string { return field })
		if (err == nil) != (test.refusal == "") || !strings.Contains(fmt.Sprint(err), test.refusal) ||
			err == nil && len(warnings) != min(len(test.warning), 1) || !strings.Contains(strings.Join(warnings, ""), test.warning) {
			t.Errorf("%s with %s: got %q and %v", test.half, test.gates, warnings, err)
		}
	}
}

// Such a configuration says nothing that stock would not do by itself.
func TestNoDefaultOfAnyReleaseStopsTheStart(t *testing.T) {
	for name, g := range table() {
		for _, s := range g.stages {
			if g.outcome == stops && g.setBy(name, map[string]bool{name: s.byDefault}) != "" {
				t.Errorf("%s=%t is the default of %s, and stops the start", name, s.byDefault, s.since)
			}
		}
	}
}

func TestAProxyGateInTheKubeletsListAloneIsNamed(t *testing.T) {
	kubelet := map[string]bool{"AllowServiceExternalIPs": false, "TopologyAwareHints": true, "PreferSameTrafficDistribution": false, "MemoryQoS": true, "Unknown": true}
	got := Misplaced(kubelet, map[string]bool{"PreferSameTrafficDistribution": true})
	if len(got) != 1 || !strings.HasPrefix(got[0], "featureGates.AllowServiceExternalIPs=false is not honoured") {
		t.Errorf("got %q", got)
	}
}
