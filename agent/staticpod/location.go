package staticpod

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	yamlv3 "go.yaml.in/yaml/v3"
	v1 "k8s.io/api/core/v1"
	kjson "sigs.k8s.io/json"
)

// A location is a pod's position in a manifest's text. The text is parsed for line numbers only to report an error.
type location struct {
	text     []byte
	document int
	prefix   string // such as "items[2].", for a pod in a list
}

// describe formats an error about a field, with its line number.
func (l location) describe(path, problem string) string {
	path = l.prefix + path
	var root yamlv3.Node
	decoder := yamlv3.NewDecoder(bytes.NewReader(l.text))
	for range l.document + 1 {
		if decoder.Decode(&root) != nil || len(root.Content) == 0 {
			return path + ": " + problem
		}
	}
	return fmt.Sprintf("line %d: %s: %s", lineOf(root.Content[0], path), path, problem)
}

// lineOf returns the line of a field or, if the manifest omits it, of its nearest parent.
func lineOf(node *yamlv3.Node, path string) int {
	line := node.Line
	for {
		path = strings.TrimPrefix(path, ".")
		var next *yamlv3.Node
		for i, child := range node.Content {
			key, value := strconv.Itoa(i), child
			if node.Kind == yamlv3.MappingNode {
				if i%2 == 1 {
					continue
				}
				key, value = child.Value, node.Content[i+1]
			}
			if rest, ok := cutStep(path, key); ok {
				next, path, line = value, rest, child.Line
				break
			}
		}
		if node = next; node == nil {
			return line
		}
	}
}

// cutStep removes key or [key] from the start of a path.
func cutStep(path, key string) (string, bool) {
	if rest, ok := strings.CutPrefix(path, "["+key+"]"); ok {
		return rest, true
	}
	rest, ok := strings.CutPrefix(path, key)
	return rest, ok && path != "" && (rest == "" || rest[0] == '.' || rest[0] == '[')
}

// undecodableField returns the path of the value that makes a pod fail to decode. The decoder's error has no path for a
// bad quantity, and no index for a list element. So each field and element is decoded alone, inside empty parents.
func undecodableField(value json.RawMessage) (path string) {
	before, after := "", ""
	fails := func(inner string) bool {
		return kjson.UnmarshalCaseSensitivePreserveInts([]byte(before+inner+after), &v1.Pod{}) != nil
	}
	for {
		var fields map[string]json.RawMessage
		var elements []json.RawMessage
		if json.Unmarshal(value, &fields) == nil && !fails("{}") {
			keys := slices.Sorted(maps.Keys(fields))
			open := func(key string) string { return "{" + strconv.Quote(key) + ":" }
			if i := slices.IndexFunc(keys, func(key string) bool { return fails(open(key) + string(fields[key]) + "}") }); i >= 0 {
				value, path, before, after = fields[keys[i]], path+"."+keys[i], before+open(keys[i]), "}"+after
				continue
			}
		} else if json.Unmarshal(value, &elements) == nil && !fails("[]") {
			if i := slices.IndexFunc(elements, func(e json.RawMessage) bool { return fails("[" + string(e) + "]") }); i >= 0 {
				value, path, before, after = elements[i], fmt.Sprintf("%s[%d]", path, i), before+"[", "]"+after
				continue
			}
		}
		return strings.TrimPrefix(path, ".")
	}
}
