package volumes

import (
	"reflect"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

func TestEachKindMatchesTheSourcesThatItCanSetUp(t *testing.T) {
	inline, persistent := jsonFields[v1.VolumeSource](), jsonFields[v1.PersistentVolumeSource]()
	for _, k := range kinds() {
		if inline.Has(k.field) != (k.setUp != nil) || persistent.Has(k.field) != (k.setUpPV != nil) || k.setUp == nil && k.setUpPV == nil {
			t.Errorf("the set-up functions of %q do not match the API's fields", k.field)
		}
	}
}

func jsonFields[T any]() sets.Set[string] {
	names := sets.New[string]()
	for field := range reflect.TypeFor[T]().Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		names.Insert(name)
	}
	return names
}
