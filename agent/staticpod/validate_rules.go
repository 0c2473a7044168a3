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

// validator collects a pod's validation errors.
type validator struct{ list field.ErrorList }

func (f *validator) add(errs ...*field.Error) { f.list = append(f.list, errs...) }

// require adds an error unless ok.
func require[T any](f *validator, ok bool, at *field.Path, value T, rule string) {
	if !ok {
		f.add(field.Invalid(at, value, rule))
	}
}

// check adds the errors that one of apimachinery's validation functions returns.
func check[T any](f *validator, at *field.Path, value T, validate func(T) []string) {
	for _, rule := range validate(value) {
		f.add(field.Invalid(at, value, rule))
	}
}

func oneOf[T ~string](f *validator, at *field.Path, value T, allowed ...T) {
	if !slices.Contains(allowed, value) {
		f.add(field.NotSupported(at, string(value), allowed))
	}
}

// optionalOneOf is oneOf for a field that may be left out.
func optionalOneOf[T ~string](f *validator, at *field.Path, value *T, allowed ...T) {
	if value != nil {
		oneOf(f, at, *value, allowed...)
	}
}

// exactlyOne checks that one member of a union, a struct of pointers, is set.
func exactlyOne[T any](f *validator, at *field.Path, choice T, what string) {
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

func (f *validator) present(at *field.Path, value string) bool {
	if value == "" {
		f.add(field.Required(at, ""))
	}
	return value != ""
}

func (f *validator) unique(at *field.Path, value string, seen sets.Set[string]) {
	if seen.Has(value) {
		f.add(field.Duplicate(at, value))
	}
	seen.Insert(value)
}

// name checks the name of a container or a volume, which becomes the name of a folder.
func (f *validator) name(at *field.Path, name string, seen sets.Set[string]) {
	if f.present(at, name) {
		check(f, at, name, validation.IsDNS1123Label)
		f.unique(at, name, seen)
	}
}

func (f *validator) noParent(at *field.Path, p string) {
	require(f, !slices.Contains(strings.Split(p, "/"), ".."), at, p, "must not contain '..'")
}

// descending checks that a path stays below the folder that it is joined to.
func (f *validator) descending(at *field.Path, p string) {
	require(f, !path.IsAbs(p), at, p, "must be a relative path")
	f.noParent(at, p)
}

// reference rejects a field that names an API object. The node authorizer allows such reads only for API pods.
func (f *validator) reference(used bool, at *field.Path, resource string) {
	if used {
		f.add(field.Forbidden(at, "static pods may not reference "+resource))
	}
}
