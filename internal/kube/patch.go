package kube

import (
	"encoding/json"

	"k8s.io/apimachinery/pkg/util/strategicpatch"
)

// StrategicPatch returns the strategic merge patch that turns before into after. It names no
// resource version, so no other writer can make it fail, and it leaves their fields and
// conditions as they are by then. It does name the UID: the API server calls it invalid
// for another object of the same name.
func StrategicPatch[T any, PT interface {
	*T
	Object
}](before, after PT) ([]byte, error) {
	anonymous := *before
	PT(&anonymous).SetUID("")
	PT(&anonymous).SetResourceVersion(after.GetResourceVersion())
	from, err := json.Marshal(&anonymous)
	if err != nil {
		return nil, err
	}
	to, err := json.Marshal(after)
	if err != nil {
		return nil, err
	}
	return strategicpatch.CreateTwoWayMergePatch(from, to, after)
}
