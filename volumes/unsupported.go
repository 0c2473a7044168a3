package volumes

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	v1 "k8s.io/api/core/v1"
)

// unsupported names the kind of a source that cannot be mounted, as a manifest spells it.
func unsupported[T v1.VolumeSource | v1.PersistentVolumeSource | v1.VolumeProjection](source *T) error {
	for field, value := range reflect.ValueOf(source).Elem().Fields() {
		if !value.IsZero() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			return fmt.Errorf("this node's agent, Keelson, does not support %s volumes", name)
		}
	}
	return errors.New("it has no source of a kind that this node's agent, Keelson, knows")
}
