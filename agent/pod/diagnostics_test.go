package pod

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/cri"
)

func TestPodsWithoutAWorkerNameTheSourceTheyWaitFor(t *testing.T) {
	for want, pool := range map[Source]*Pool{
		SourceRuntime:  {api: map[types.UID]*v1.Pod{"1": {}}},
		SourceAPI:      {runtimePods: map[types.UID]cri.ListedPod{"1": {}}},
		SourceManifest: {runtimePods: map[types.UID]cri.ListedPod{"1": {Static: true}}},
	} {
		if got := pool.Diagnostics(); len(got) != 1 || got[0].AwaitedSource != want {
			t.Errorf("got %+v, want one that waits for %s", got, want)
		}
	}
}
