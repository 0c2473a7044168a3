package node

import (
	"strings"
	"testing"

	"keelson/internal/gates"
	"keelson/internal/version"
)

func TestTheNodeDeclaresOnlyFeaturesThatItHasNow(t *testing.T) {
	const resizes = "InPlacePodLevelResourcesVerticalScaling InPlacePodVerticalScalingInitContainers"
	const all = "ExtendWebSocketsToKubelet " + resizes + " RestartAllContainersOnContainerExits"
	for _, test := range []struct {
		release version.Release
		given   map[string]bool
		want    string
	}{
		{34, nil, ""},
		{35, nil, ""},
		{35, map[string]bool{"NodeDeclaredFeatures": true, "RestartAllContainersOnContainerExits": true}, "RestartAllContainersOnContainerExits"},
		{36, nil, all},
		{37, map[string]bool{"VolumeBindMountOptions": true, "UserNamespacesHostNetworkSupport": true}, all},
		{37, map[string]bool{"ExtendWebSocketsToKubelet": false, "ContainerRestartRules": false}, resizes},
		{37, map[string]bool{"PodLevelResources": false}, strings.Replace(all, "InPlacePodLevelResourcesVerticalScaling ", "", 1)},
	} {
		got := declaredFeatures(gates.Set{Given: test.given, Current: version.NewCurrent(test.release)})
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s with %v: got %v", test.release, test.given, got)
		}
	}
}
