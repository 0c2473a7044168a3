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

// A place is where in a text a pod is written. It is looked into only to report a fault.
type place struct {
	text     []byte
	document int
	prefix   string // of a list's item
}

// describe says what is wrong with a field, and on which line.
func (p place) describe(path, fault string) string {
	path = p.prefix + path
	var root yamlv3.Node
	decoder := yamlv3.NewDecoder(bytes.NewReader(p.text))
	for range p.document + 1 {
		if decoder.Decode(&root) != nil || len(root.Content) == 0 {
			return path + ": " + fault
		}
	}
	return fmt.Sprintf("line %d: %s: %s", lineOf(root.Content[0], path), path, fault)
}

// lineOf returns the line of a field, or that of its nearest parent if it is not written.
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

// blame returns the path of the value that keeps a pod from being decoded. The
// decoder does not say, for a quantity, nor which element of a list it was in.
// So each part is tried alone, inside empty parents.
func blame(value json.RawMessage) (path string) {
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
