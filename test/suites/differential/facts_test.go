package differential

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// names are what must differ between the two sides.
type names struct{ namespace, node, nodeIP, podCIDR, serviceIP string }

// fill puts a side's names into a manifest.
func (n names) fill(manifest string) string {
	return strings.NewReplacer("<namespace>", n.namespace, "<node>", n.node, "<service-ip>", n.serviceIP).Replace(manifest)
}

// blank returns a function that replaces a side's names, and what is random, with placeholders.
func (n names) blank(pod *v1.Pod) func(string) string {
	fixed := strings.NewReplacer(string(pod.UID), "<uid>", n.namespace, "<namespace>", n.node, "<node>", n.nodeIP, "<node-ip>", n.serviceIP, "<service-ip>")
	patterns := []struct {
		pattern *regexp.Regexp
		with    string
	}{
		{regexp.MustCompile(regexp.QuoteMeta(strings.TrimSuffix(n.podCIDR, "0/24")) + `\d+`), "<pod-ip>"},
		{regexp.MustCompile(`2\d{3}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)`), "<time>"}, // not 1970, which stands for never
		{regexp.MustCompile(`(^|[ /"])[0-9a-f]{64}\b`), "$1<id>"},                   // not an image's digest, which follows a colon
		{regexp.MustCompile(`kube-api-access-\w{5}`), "kube-api-access-<random>"},
		{regexp.MustCompile(`(<uid>/containers/[^/]+/)[^/]+$`), "$1<random>"}, // the termination log
	}
	return func(text string) string {
		text = fixed.Replace(text)
		for _, p := range patterns {
			text = p.pattern.ReplaceAllString(text, p.with)
		}
		return text
	}
}

// observed is all that one side did with a pod. The requests include those for other pods.
type observed struct {
	pod        *v1.Pod
	events     sets.Set[string]
	sandboxes  []*rt.RunPodSandboxRequest
	containers []*rt.CreateContainerRequest
	// loops means that the number of restarts depends on when one looks.
	loops bool
}

// facts map a path, such as status.conditions[Ready].reason, to its value.
type facts map[string]string

// gather flattens and normalises what was observed. Of a request that was repeated, the last counts.
func gather(o observed, n names) (facts, error) {
	f, status := facts{}, o.pod.Status.DeepCopy()
	for event := range o.events {
		f["events["+event+"]"] = "seen"
	}
	for _, list := range [][]v1.ContainerStatus{status.InitContainerStatuses, status.ContainerStatuses} {
		for i := range list {
			if o.loops {
				list[i].RestartCount = min(list[i].RestartCount, 1)
			}
		}
	}
	text, err := json.Marshal(status)
	err = errors.Join(err, f.addJSON("status", text))

	sandbox := facts{}
	for _, r := range o.sandboxes {
		if metadata := r.GetConfig().GetMetadata(); metadata.GetUid() == string(o.pod.UID) {
			slices.Sort(r.Config.GetDnsConfig().GetOptions())
			clear(sandbox)
			err = errors.Join(err, sandbox.addProto("", r.Config), f.addProto(fmt.Sprintf("sandbox[%d]", metadata.Attempt), r))
		}
	}
	for _, r := range o.containers {
		metadata := r.GetConfig().GetMetadata()
		if r.GetSandboxConfig().GetMetadata().GetUid() == string(o.pod.UID) && (!o.loops || metadata.GetAttempt() <= 1) {
			err = errors.Join(err, f.addContainer(fmt.Sprintf("create[%s %d]", metadata.GetName(), metadata.GetAttempt()), r, sandbox))
		}
	}

	blank, blanked := n.blank(o.pod), facts{}
	for path, value := range f {
		if strings.HasSuffix(path, ".hostId") {
			value = "<range>" // of a user namespace
		}
		blanked[blank(path)] = blank(value)
	}
	return blanked, err
}

func (f facts) addContainer(path string, r *rt.CreateContainerRequest, sandbox facts) error {
	r = proto.CloneOf(r)
	for _, variable := range r.Config.Envs {
		f[path+".env["+variable.Key+"]"] = string(variable.Value)
	}
	// The request repeats the sandbox's configuration. Only where it departs from that is news.
	slices.Sort(r.SandboxConfig.GetDnsConfig().GetOptions())
	repeated := facts{}
	err := repeated.addProto("", r.SandboxConfig)
	for _, d := range compare(sandbox, repeated) {
		f[path+".sandboxConfig"+d.path] = d.keelson
	}
	r.Config.Envs, r.SandboxConfig = nil, nil
	return errors.Join(err, f.addProto(path, r))
}

func (f facts) addProto(path string, message proto.Message) error {
	text, err := protojson.Marshal(message)
	return errors.Join(err, f.addJSON(path, text))
}

func (f facts) addJSON(path string, text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	var tree any
	err := decoder.Decode(&tree)
	f.add(path, tree)
	return err
}

// add flattens decoded JSON. A list's items go by name where they have one, so that one
// missing item is one difference; their order is a fact of its own.
func (f facts) add(path string, tree any) {
	switch tree := tree.(type) {
	case nil:
	case map[string]any:
		if len(tree) == 0 {
			f[path] = "{}"
		}
		for key, value := range tree {
			f.add(path+"."+key, value)
		}
	case []any:
		var order []string
		for i, item := range tree {
			fields, isObject := item.(map[string]any)
			if !isObject {
				order = append(order, fmt.Sprintf("'%v'", item))
				continue
			}
			key := fmt.Sprint(cmp.Or(fields["containerPath"], fields["mountPath"], fields["name"], fields["type"], any(i)))
			order = append(order, key)
			f.add(path+"["+key+"]", item)
		}
		f[path] = strings.Join(order, " ")
	default:
		f[path] = fmt.Sprint(tree)
	}
}

const absent = "<absent>"

// A difference is a path whose values disagree.
type difference struct{ path, stock, keelson string }

func (d difference) String() string { return fmt.Sprintf("%s: %q => %q", d.path, d.stock, d.keelson) }

// compare lists the differences in a fixed order: events, the status, then the requests.
// A request that only one side made is one difference.
func compare(stock, keelson facts) []difference {
	value := func(f facts, path string) string {
		if value, has := f[path]; has {
			return value
		}
		return absent
	}
	made := func(f facts, request string) string {
		if _, has := f[request+".config.metadata.name"]; has {
			return "requested"
		}
		return absent
	}
	var outcomes, requests []difference
	paths := maps.Clone(stock)
	maps.Copy(paths, keelson)
	for _, path := range slices.Sorted(maps.Keys(paths)) {
		d := difference{path, value(stock, path), value(keelson, path)}
		request, _, _ := strings.Cut(path, ".")
		switch whole := (difference{request, made(stock, request), made(keelson, request)}); {
		case d.stock == d.keelson:
		case whole.stock != whole.keelson:
			requests = append(requests, whole)
		case whole.stock != absent:
			requests = append(requests, d)
		default:
			outcomes = append(outcomes, d)
		}
	}
	return append(outcomes, slices.Compact(requests)...)
}
