package spec

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/downward"
	"keelson/internal/expand"
)

// Objects gets the ConfigMaps and Secrets that a pod refers to, or returns a NotFound error.
type Objects interface {
	ConfigMap(ctx context.Context, namespace, name string) (*v1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*v1.Secret, error)
}

// Environment returns a container's variables, sorted by name. env overrides
// envFrom, which overrides the variables of Services. services may hold those
// of any namespace; the ones that the pod may not see are skipped.
func Environment(ctx context.Context, node Node, pod *v1.Pod, c *v1.Container, services []*v1.Service, objects Objects, readFile ReadFile) ([]*rt.KeyValue, error) {
	e := environment{
		node: node, pod: pod, container: c, objects: objects,
		vars: serviceVariables(pod, services), origins: map[string]origin{}, read: map[object]map[string]string{}, bytesLeft: maxText,
		readFile: readFile, fileKeys: fileKeys(c), files: map[volumePath]envFile{},
	}
	for _, source := range c.EnvFrom {
		if err := e.addAll(ctx, source); err != nil {
			return nil, err
		}
	}
	for _, variable := range c.Env {
		if err := e.add(ctx, variable); err != nil {
			return nil, err
		}
	}
	result := make([]*rt.KeyValue, 0, len(e.vars))
	for _, name := range slices.Sorted(maps.Keys(e.vars)) {
		if err := e.check(name); err != nil {
			return nil, err
		}
		result = append(result, &rt.KeyValue{Key: name, Value: []byte(e.vars[name])})
	}
	return result, nil
}

// EmptyPodIPVariables returns the variables that refer to status.podIP or podIPs while the pod has no IP, as on the
// host network before the Node has an address. That is no error, since the cloud controller that sets the
// Node's addresses may be such a pod.
func EmptyPodIPVariables(pod *v1.Pod, c *v1.Container) (names []string) {
	for _, variable := range c.Env {
		if from := variable.ValueFrom; pod.Status.PodIP == "" && from != nil && from.FieldRef != nil && strings.HasPrefix(from.FieldRef.FieldPath, "status.podIP") {
			names = append(names, variable.Name)
		}
	}
	return names
}

// EnvMap indexes variables by name.
func EnvMap(env []*rt.KeyValue) map[string]string {
	vars := make(map[string]string, len(env))
	for _, variable := range env {
		vars[variable.Key] = string(variable.Value)
	}
	return vars
}

// An object is a ConfigMap or Secret in the pod's namespace.
type object struct{ kind, name string }

const (
	kindConfigMap = "ConfigMap"
	kindSecret    = "Secret"
)

// An origin is the key that a variable's value was read from. It is zero for any other value.
type origin struct {
	object
	key string
}

type environment struct {
	node      Node
	pod       *v1.Pod
	container *v1.Container
	objects   Objects
	readFile  ReadFile
	fileKeys  map[string]bool

	vars    map[string]string
	origins map[string]origin
	// read keeps each object as first seen, so that all its keys come from one version.
	read      map[object]map[string]string
	files     map[volumePath]envFile
	bytesLeft int
}

func (e *environment) set(name, value string, from origin) error {
	if e.bytesLeft -= len(name) + len(value); e.bytesLeft < 0 {
		return fmt.Errorf("the environment exceeds %d MiB at variable %q", maxText>>20, name)
	}
	e.vars[name], e.origins[name] = value, from
	return nil
}

// unfit says why a value would not reach the process unchanged, or returns "". CRI carries any bytes, but runtimes
// pass them on in JSON, which replaces invalid UTF-8, and a NUL ends a variable.
func unfit(value string) string {
	switch {
	case !utf8.ValidString(value):
		return "is not valid UTF-8"
	case strings.ContainsRune(value, 0):
		return "has a NUL byte"
	default:
		return ""
	}
}

// check rejects a variable whose value is unfit.
func (e *environment) check(name string) error {
	problem := unfit(e.vars[name])
	if problem == "" {
		return nil
	}
	if from := e.origins[name]; from.key != "" {
		return fmt.Errorf("variable %q: key %s in %s %s/%s %s, which a variable cannot hold; mount it as a file",
			name, from.key, from.kind, e.pod.Namespace, from.name, problem)
	}
	return fmt.Errorf("variable %q: its value %s", name, problem)
}

func (e *environment) lookup(name string) (string, bool) {
	value, ok := e.vars[name]
	return value, ok
}

func (e *environment) addAll(ctx context.Context, source v1.EnvFromSource) error {
	var from object
	var optional *bool
	switch {
	case source.ConfigMapRef != nil:
		from, optional = object{kindConfigMap, source.ConfigMapRef.Name}, source.ConfigMapRef.Optional
	case source.SecretRef != nil:
		from, optional = object{kindSecret, source.SecretRef.Name}, source.SecretRef.Optional
	default:
		return errors.New("envFrom has a source that Keelson does not know")
	}
	data, err := e.data(ctx, from, optional)
	for key, value := range data {
		if err := e.set(source.Prefix+key, value, origin{from, key}); err != nil {
			return err
		}
	}
	return err
}

func (e *environment) add(ctx context.Context, variable v1.EnvVar) error {
	var value string
	var err error
	switch from := variable.ValueFrom; {
	case variable.Value != "" || from == nil:
		// If the expansion exceeds the limit, set returns the error.
		value, _ = expand.Text(variable.Value, e.lookup, e.bytesLeft)
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		return e.addKey(ctx, variable.Name, object{kindConfigMap, ref.Name}, ref.Key, ref.Optional)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		return e.addKey(ctx, variable.Name, object{kindSecret, ref.Name}, ref.Key, ref.Optional)
	case from.FieldRef != nil:
		path := from.FieldRef.FieldPath
		if value, err = downward.Field(e.pod, path); value == "" && (path == "status.hostIP" || path == "status.hostIPs") {
			err = fmt.Errorf("host IP unknown: the Node has no address for %s yet", path)
		}
	case from.ResourceFieldRef != nil:
		value, err = downward.Resource(e.pod, e.container.Name, from.ResourceFieldRef, e.node.Allocatable)
	case from.FileKeyRef != nil:
		return e.addFileKey(ctx, variable.Name, from.FileKeyRef)
	default:
		err = errors.New("valueFrom has a source that Keelson does not know")
	}
	if err != nil {
		return fmt.Errorf("variable %q: %w", variable.Name, err)
	}
	return e.set(variable.Name, value, origin{})
}

func (e *environment) addKey(ctx context.Context, name string, from object, key string, optional *bool) error {
	data, err := e.data(ctx, from, optional)
	if value, ok := data[key]; ok {
		return e.set(name, value, origin{from, key})
	}
	if err != nil || ptr.Deref(optional, false) {
		return err
	}
	return fmt.Errorf("couldn't find key %s in %s %s/%s", key, from.kind, e.pod.Namespace, from.name)
}

// data returns an object's keys, and none for an optional object that is absent.
func (e *environment) data(ctx context.Context, from object, optional *bool) (map[string]string, error) {
	if data, ok := e.read[from]; ok {
		return data, nil
	}
	data, err := e.fetch(ctx, from)
	switch {
	case err == nil:
		e.read[from] = data
	case apierrors.IsNotFound(err) && ptr.Deref(optional, false):
		return nil, nil
	}
	return data, err
}

func (e *environment) fetch(ctx context.Context, from object) (map[string]string, error) {
	if from.kind == kindConfigMap {
		configMap, err := e.objects.ConfigMap(ctx, e.pod.Namespace, from.name)
		if err != nil {
			return nil, err
		}
		return configMap.Data, nil
	}
	secret, err := e.objects.Secret(ctx, e.pod.Namespace, from.name)
	if err != nil {
		return nil, err
	}
	data := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		data[key] = string(value)
	}
	return data, nil
}
