package node

import (
	"encoding/json"
	"slices"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/kube"
)

// versionedPatch returns a merge patch that applies only if the Node still has the resource version of before. A merge
// patch replaces whole lists, so without that check it could undo a condition that another writer has just set.
func versionedPatch(before, after *v1.Node) ([]byte, error) {
	unversioned := *before
	unversioned.ResourceVersion = ""
	from, err := json.Marshal(&unversioned)
	if err != nil {
		return nil, err
	}
	to, err := json.Marshal(after)
	if err != nil {
		return nil, err
	}
	return jsonpatch.CreateMergePatch(from, to)
}

// unversionedPatch returns a strategic merge patch, which merges conditions by type. It would merge addresses by type
// too, but two addresses may have the same type, so the patch replaces that list.
func unversionedPatch(before, after *v1.Node) ([]byte, error) {
	base := *before
	base.Status.Addresses = after.Status.Addresses
	patch, err := kube.StrategicPatch(&base, after)
	if err != nil || slices.Equal(before.Status.Addresses, after.Status.Addresses) {
		return patch, err
	}
	addresses := []any{map[string]string{"$patch": "replace"}}
	for _, address := range after.Status.Addresses {
		addresses = append(addresses, address)
	}
	replacement, err := json.Marshal(map[string]any{"status": map[string]any{"addresses": addresses}})
	if err != nil {
		return nil, err
	}
	return jsonpatch.MergeMergePatches(patch, replacement)
}
