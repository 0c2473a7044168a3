package staticpod

import (
	"path"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// faults collects what is wrong with a pod.
type faults struct{ list field.ErrorList }

func (f *faults) add(errs ...*field.Error) { f.list = append(f.list, errs...) }

// require notes a fault unless ok.
func require[T any](f *faults, ok bool, at *field.Path, value T, rule string) {
	if !ok {
		f.add(field.Invalid(at, value, rule))
	}
}

// check notes what one of the API's own validators says of a value.
func check[T any](f *faults, at *field.Path, value T, validator func(T) []string) {
	for _, rule := range validator(value) {
		f.add(field.Invalid(at, value, rule))
	}
}

func oneOf[T ~string](f *faults, at *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		f.add(field.NotSupported(at, string(value), allowed))
	}
}

// optionalOneOf is oneOf for a field that may be left out.
func optionalOneOf[T ~string](f *faults, at *field.Path, value *T, allowed ...T) {
	if value != nil {
		oneOf(f, at, *value, allowed...)
	}
}

// exactlyOne checks a struct of pointers that stands for a choice.
func exactlyOne[T any](f *faults, at *field.Path, choice T, what string) {
	set := 0
	for _, member := range reflect.ValueOf(choice).Fields() {
		if !member.IsZero() {
			set++
		}
	}
	if set != 1 {
		f.add(field.Required(at, "must have exactly one "+what))
	}
}

func (f *faults) present(at *field.Path, value string) bool {
	if value == "" {
		f.add(field.Required(at, ""))
	}
	return value != ""
}

func (f *faults) unique(at *field.Path, value string, seen sets.Set[string]) {
	if seen.Has(value) {
		f.add(field.Duplicate(at, value))
	}
	seen.Insert(value)
}

// name checks the name of a container or a volume, which becomes the name of a folder.
func (f *faults) name(at *field.Path, name string, seen sets.Set[string]) {
	if f.present(at, name) {
		check(f, at, name, validation.IsDNS1123Label)
		f.unique(at, name, seen)
	}
}

func (f *faults) noParent(at *field.Path, p string) {
	require(f, !slices.Contains(strings.Split(p, "/"), ".."), at, p, "must not contain '..'")
}

// descending checks a path that must stay below the folder it is joined to.
func (f *faults) descending(at *field.Path, p string) {
	require(f, !path.IsAbs(p), at, p, "must be a relative path")
	f.noParent(at, p)
}

// reference refuses a field that names an API object, which a node may read only for pods that the API knows.
func (f *faults) reference(used bool, at *field.Path, resource string) {
	if used {
		f.add(field.Forbidden(at, "static pods may not reference "+resource))
	}
}
