// Package kubetest holds code that the unit tests' fake API servers share.
package kubetest

import (
	"encoding/json"
	"errors"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"keelson/internal/kube"
)

// Patched returns a patched copy of an object, or the error that the API server would give.
func Patched[T any, PT interface {
	*T
	kube.Object
}](stored PT, kind types.PatchType, patch []byte) (PT, error) {
	invalid := func(path string, err error) error {
		return apierrors.NewInvalid(schema.GroupKind{}, stored.GetName(), field.ErrorList{field.Forbidden(field.NewPath(path), err.Error())})
	}
	document, err := json.Marshal(stored)
	if err != nil {
		return nil, err
	}
	switch kind {
	case types.JSONPatchType:
		var operations jsonpatch.Patch
		if operations, err = jsonpatch.DecodePatch(patch); err == nil {
			document, err = operations.Apply(document)
		}
	case types.MergePatchType:
		document, err = jsonpatch.MergePatch(document, patch)
	default:
		document, err = strategicpatch.StrategicMergePatch(document, patch, stored)
	}
	patched := PT(new(T))
	if err == nil {
		err = json.Unmarshal(document, patched)
	}
	switch {
	case err != nil:
		return nil, invalid("patch", err)
	case patched.GetResourceVersion() != stored.GetResourceVersion():
		return nil, apierrors.NewConflict(schema.GroupResource{}, stored.GetName(), errors.New("the object has been modified"))
	case patched.GetUID() != stored.GetUID():
		return nil, invalid("metadata.uid", errors.New("field is immutable"))
	}
	return patched, nil
}
