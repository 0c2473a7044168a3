package staticpod

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	yamlv2 "go.yaml.in/yaml/v2"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"keelson/internal/podspec"
)

const (
	maxManifestSize = 10 << 20
	maxErrors       = 5 // per error message
)

// A parser parses manifests. It caches the result for each origin by the text's hash, so that a periodic check that
// finds no change costs only that hash.
type parser struct {
	node, source string
	last         map[string]parsed
}

type parsed struct {
	sum [sha256.Size]byte
	readResult
}

func (p *parser) parse(origin string, text []byte) readResult {
	sum := sha256.Sum256(text)
	if p.last[origin].sum != sum {
		var r readResult
		r.manifests, r.warnings, r.err = parse(text, p.node, p.source)
		p.last[origin] = parsed{sum, r}
	}
	return p.last[origin].readResult
}

// parse reads Pods and lists of Pods from YAML or JSON. One error rejects the whole text.
func parse(text []byte, node, source string) (manifests []manifest, warnings []string, err error) {
	documents, err := splitDocuments(text)
	if err != nil {
		return nil, nil, err
	}
	if !slices.ContainsFunc(documents, func(d json.RawMessage) bool { return d != nil }) {
		return nil, nil, errors.New("it is empty")
	}
	for index, document := range documents {
		if document == nil {
			continue
		}
		at := location{text: text, document: index}
		items, listed, err := splitList(document, at)
		if err != nil {
			return nil, nil, err
		}
		for i, item := range items {
			if listed {
				at.prefix = fmt.Sprintf("items[%d].", i)
			}
			m, unknown, err := parsePod(item, at, node, source)
			if err != nil {
				return nil, nil, err
			}
			if slices.ContainsFunc(manifests, func(other manifest) bool { return other.key() == m.key() }) {
				return nil, nil, errors.New(at.describe("metadata.name", "pod "+m.key().String()+" is defined twice"))
			}
			manifests, warnings = append(manifests, m), append(warnings, unknown...)
		}
	}
	return manifests, warnings, nil
}

// splitDocuments returns each YAML document as JSON, and nil for an empty one.
func splitDocuments(text []byte) ([]json.RawMessage, error) {
	if json.Valid(text) {
		return []json.RawMessage{text}, nil
	}
	var documents []json.RawMessage
	for decoder := yamlv2.NewDecoder(bytes.NewReader(text)); ; {
		var value map[string]any
		if err := decoder.Decode(&value); errors.Is(err, io.EOF) {
			return documents, nil
		} else if err != nil {
			return nil, err
		}
		var document []byte
		if value != nil {
			// kubectl's YAML-to-JSON conversion takes the text of a single document.
			alone, err := yamlv2.Marshal(value)
			if err == nil {
				document, err = yaml.YAMLToJSON(alone)
			}
			if err != nil {
				return nil, err
			}
		}
		documents = append(documents, document)
	}
}

// splitList returns the pods of a document: its items if it is a list, or else itself.
func splitList(document json.RawMessage, at location) (items []json.RawMessage, listed bool, err error) {
	var head struct {
		metav1.TypeMeta `json:",inline"`
		Items           []json.RawMessage `json:"items"`
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(document, &head); err != nil {
		return nil, false, fmt.Errorf("it is neither a Pod nor a list of Pods: %w", err)
	}
	switch {
	case head.Kind != "Pod" && head.Kind != "PodList" && head.Kind != "List":
		return nil, false, errors.New(at.describe("kind", fmt.Sprintf("must be Pod or PodList, not %q", head.Kind)))
	case head.APIVersion != "v1":
		return nil, false, errors.New(at.describe("apiVersion", fmt.Sprintf("must be v1, not %q", head.APIVersion)))
	case head.Kind == "Pod":
		return []json.RawMessage{document}, false, nil
	}
	return head.Items, true, nil
}

func parsePod(item json.RawMessage, at location, node, source string) (m manifest, warnings []string, err error) {
	var written v1.Pod
	unknown, err := kjson.UnmarshalStrict(item, &written, kjson.DisallowUnknownFields)
	if err != nil {
		return m, nil, errors.New(at.describe(undecodableField(item), err.Error()))
	}
	for _, err := range unknown[:min(len(unknown), maxErrors)] {
		if named, ok := err.(kjson.FieldError); ok {
			warnings = append(warnings, at.describe(named.FieldPath(), "unknown field"))
		}
	}
	m.Pod = forNode(&written, node, source)
	setDefaults(m.Pod)
	errs := validate(m.Pod)
	if written.Name == "" {
		errs = field.ErrorList{field.Required(field.NewPath("metadata", "name"), "")}
	}
	if written.Kind != "" && written.Kind != "Pod" {
		errs = field.ErrorList{field.NotSupported(field.NewPath("kind"), written.Kind, []string{"Pod"})}
	}
	var lines []string
	for _, fieldErr := range errs[:min(len(errs), maxErrors)] {
		lines = append(lines, at.describe(fieldErr.Field, fieldErr.ErrorBody()))
	}
	if len(lines) > 0 {
		return m, nil, errors.New(strings.Join(lines, "; "))
	}
	m.Digest, err = digest(m.Pod)
	return m, warnings, err
}

// forNode binds a pod to the node. It drops the fields that only the API server or the kubelet may set, so that the
// output of "kubectl get" works as a manifest.
func forNode(written *v1.Pod, node, source string) *v1.Pod {
	pod := &v1.Pod{Spec: written.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: written.Name + "-" + strings.ToLower(node), Namespace: written.Namespace,
		Labels: written.Labels, Annotations: written.Annotations,
	}}
	orDefault(&pod.Namespace, metav1.NamespaceDefault)
	for _, key := range []string{podspec.HashAnnotation, podspec.SeenAnnotation, podspec.MirrorAnnotation} {
		delete(pod.Annotations, key)
	}
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, podspec.SourceAnnotation, source)
	pod.Spec.NodeName = node
	if source == podspec.SourceFile {
		// As in stock, tolerate all NoExecute taints: evicting the mirror pod would not stop the static pod.
		tolerateAll := v1.Toleration{Operator: v1.TolerationOpExists, Effect: v1.TaintEffectNoExecute}
		pod.Spec.Tolerations = append(slices.DeleteFunc(pod.Spec.Tolerations, func(t v1.Toleration) bool { return tolerateAll.MatchToleration(&t) }), tolerateAll)
	}
	return pod
}
