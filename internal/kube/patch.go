package kube

import (
	"encoding/json"

	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

// StrategicPatch returns the strategic merge patch that turns before into after. It has no resource version, so it
// cannot conflict with other writers, and it leaves their fields and conditions alone. It does include the UID, so the
// API server rejects it as invalid if the object has been recreated under the same name.
func StrategicPatch[T any, PT interface {
	*T
	Object
}](before, after PT) ([]byte, error) {
	withoutUID := *before
	PT(&withoutUID).SetUID("")
	PT(&withoutUID).SetResourceVersion(after.GetResourceVersion())
	from, err := json.Marshal(&withoutUID)
	if err != nil {
		return nil, err
	}
	to, err := json.Marshal(after)
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(from, to, after)
}
