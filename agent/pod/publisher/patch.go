package publisher

import (
	"context"
	"encoding/json"
	"errors"
	"reflect"
	"slices"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/kube"
	"keelson/internal/podspec"
)

// patch turns stored into update, without overwriting what others write meanwhile.
//
// A new phase must apply only if the phase is still as it was read, because another writer may have ended the pod.
// A strategic merge patch cannot test for that, and a JSON patch cannot merge conditions, so two patches are
// needed. The conditions go before a terminal phase, so that whoever sees the phase finds them, and after any
// other, so that no Pending pod is Ready.
func (p *Publisher) patch(ctx context.Context, stored, update *v1.Pod) (reply *v1.Pod, _ error) {
	from, to, rest := &stored.Status, &update.Status, *update
	if from.Phase != to.Phase {
		rest.Status = *from
		rest.Status.Conditions = to.Conditions
	}
	base := *stored
	if len(to.Conditions) == 0 && len(from.Conditions) > 0 {
		// A patch that empties the list would also drop what others have added since. With
		// an entry on both sides, which is never stored, it deletes the conditions one by one.
		rest.Status.Conditions = []v1.PodCondition{{Type: "unchanged"}}
		base.Status.Conditions = slices.Concat(from.Conditions, rest.Status.Conditions)
	}
	type request struct {
		kind types.PatchType
		data []byte
	}
	data, err := kube.StrategicPatch(&base, &rest)
	all := []request{{types.StrategicMergePatchType, data}}
	if err == nil && from.Phase != to.Phase {
		data, err = phasePatch(stored, to)
		if all = append(all, request{types.JSONPatchType, data}); !podspec.IsTerminal(to.Phase) {
			slices.Reverse(all)
		}
	}
	for i := 0; i < len(all) && err == nil; i++ {
		reply, err = p.api.Patch(ctx, stored.Name, all[i].kind, all[i].data, metav1.PatchOptions{}, "status")
	}
	return reply, err
}

// phasePatch sets every field that differs, except the conditions. The container statuses must go with the phase:
// the API server would not let a restarted agent undo a container's termination in a pod that is not terminal.
func phasePatch(stored *v1.Pod, to *v1.PodStatus) ([]byte, error) {
	type operation struct {
		Op    string `json:"op"`
		Path  string `json:"path"`
		Value any    `json:"value,omitempty"`
	}
	before, unreadable := runtime.DefaultUnstructuredConverter.ToUnstructured(&stored.Status)
	after, err := runtime.DefaultUnstructuredConverter.ToUnstructured(to)
	if err := errors.Join(unreadable, err); err != nil {
		return nil, err
	}
	operations := []operation{{"test", "/metadata/uid", stored.UID}, {"test", "/status/phase", stored.Status.Phase}}
	for _, field := range sets.List(sets.KeySet(before).Union(sets.KeySet(after)).Delete("conditions")) {
		if value, set := after[field]; !set {
			operations = append(operations, operation{Op: "remove", Path: "/status/" + field})
		} else if !reflect.DeepEqual(value, before[field]) {
			// The pointer keeps a null from being left out.
			operations = append(operations, operation{"add", "/status/" + field, &value})
		}
	}
	return json.Marshal(operations)
}
