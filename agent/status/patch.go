package status

import (
	"encoding/json"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/internal/kube"
	"keelson/internal/podspec"
)

type patch struct {
	kind types.PatchType
	data []byte
}

// patches lead from stored to update, whatever others write meanwhile.
//
// The phase has a patch of its own, which holds only while the phase is as it was read: someone
// else may have ended the pod, and a strategic merge patch cannot test for that. A terminal
// phase comes last, so that whoever sees it finds the exit codes. Any other comes first, so
// that no Pending pod is Ready.
func patches(stored, update *v1.Pod) ([]patch, error) {
	from, to, rest := &stored.Status, &update.Status, *update
	if from.Phase != to.Phase {
		rest.Status.Phase, rest.Status.Reason, rest.Status.Message = from.Phase, from.Reason, from.Message
	}
	base := *stored
	if len(to.Conditions) == 0 && len(from.Conditions) > 0 {
		// A patch that empties the list would also drop what others have added since. With
		// an entry on both sides, which is never stored, it deletes the conditions one by one.
		rest.Status.Conditions = []v1.PodCondition{{Type: "unchanged"}}
		base.Status.Conditions = slices.Concat(from.Conditions, rest.Status.Conditions)
	}
	data, err := kube.StrategicPatch(&base, &rest)
	all := []patch{{types.StrategicMergePatchType, data}}
	if err != nil || from.Phase == to.Phase {
		return all, err
	}
	data, err = phasePatch(stored, to)
	if all = append(all, patch{types.JSONPatchType, data}); !podspec.IsTerminal(to.Phase) {
		slices.Reverse(all)
	}
	return all, err
}

func phasePatch(stored *v1.Pod, to *v1.PodStatus) ([]byte, error) {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value string `json:"value"`
	}
	return json.Marshal([]operation{
		{"test", "/metadata/uid", string(stored.UID)},
		{"test", "/status/phase", string(stored.Status.Phase)},
		{"add", "/status/phase", string(to.Phase)},
		{"add", "/status/reason", to.Reason},
		{"add", "/status/message", to.Message},
	})
}
