package gates

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestEveryRowIsWhole(t *testing.T) {
	for name, g := range gatesOfRelease() {
		judged := slices.Contains([]string{"kubelet", "proxy", "both"}, g.half) &&
			(g.support == "honoured" || (g.support == "stops" || g.support == "warns") && g.effect != "")
		if !slices.Contains([]string{"alpha", "beta", "stable", "deprecated"}, g.stage) || g.half != "" && !judged {
			t.Errorf("%s: %+v", name, g)
		}
	}
}

func TestAGateIsCheckedByWhatItChanges(t *testing.T) {
	for _, test := range []struct {
		half                           Half
		gates, inUse, warning, refusal string
	}{
		{Kubelet, "RotateKubeletServerCertificate=true, MemoryQoS=false,HPAScaleToZero=true,EventedPLEG=true,ImageVolume=true,AllAlpha=false", "", "", ""},
		{Kubelet, "MemoryQoS=true", "", "", "featureGates.MemoryQoS=true is not supported"},
		{Proxy, "MemoryQoS=true", "", "", ""},
		{Kubelet, "PreferSameTrafficDistribution=false", "", "", ""},
		{Proxy, "PreferSameTrafficDistribution=false", "", "", "PreferSameTrafficDistribution"},
		{Kubelet, "DisableCPUQuotaWithExclusiveCPUs=false", "", "", ""},
		{Kubelet, "DisableCPUQuotaWithExclusiveCPUs=false", "cpuManagerPolicy", "", "DisableCPUQuotaWithExclusiveCPUs"},
		{Kubelet, "ContainerStopSignals=true", "", "stopSignal is refused", ""},
		{Kubelet, "ContainerRestartRules=true,EnvFiles=true,HostnameOverride=true", "", "", ""},
		{Kubelet, "ContainerRestartRules=false", "", "restartPolicyRules still apply", ""},
		{Kubelet, "EnvFiles=false", "", "fileKeyRef is still read", ""},
		{Kubelet, "HostnameOverride=false", "", "hostnameOverride still applies", ""},
		{Kubelet, "Theirs=true,Other=false", "", `no such gate: "Other", "Theirs"`, ""},
		{Kubelet, "AllBeta=false,ContainerRestartRules=true,EnvFiles=true,HostnameOverride=true", "", "", "AllBeta=false sets UserNamespacesSupport"},
		{Proxy, "AllAlpha=true", "", "", "AllAlpha=true sets ComponentFlagz"},
		{Proxy, "AllAlpha=true,ComponentFlagz=false,ComponentStatusz=false", "", "", ""},
	} {
		var set map[string]bool
		if err := Parse(test.gates, &set); err != nil {
			t.Fatal(err)
		}
		warnings, err := Check(test.half, set, map[string]bool{test.inUse: true}, func(field string) string { return field })
		if (err == nil) != (test.refusal == "") || !strings.Contains(fmt.Sprint(err), test.refusal) ||
			len(warnings) != min(len(test.warning), 1) || !strings.Contains(strings.Join(warnings, ""), test.warning) {
			t.Errorf("%s with %s: got %q and %v", test.half, test.gates, warnings, err)
		}
	}
}
