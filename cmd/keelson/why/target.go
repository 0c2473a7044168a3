package why

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// A target is what a command asks about. A list has no name, and may have no namespace.
type target struct{ resource, namespace, name string }

func (t target) path() string {
	if t.resource == "node" {
		return "/why/node"
	}
	return strings.TrimRight("/why/"+t.resource+"/"+t.namespace+"/"+t.name, "/")
}

func parseTarget(words []string, namespace, defaultNamespace string) (target, error) {
	if len(words) == 1 && words[0] == "pods" {
		return checkNames(target{"pods", namespace, ""})
	}
	if len(words) < 2 || len(words) > 3 || words[0] != "why" {
		return target{}, errors.New("want `why POD`, `why service/NAME`, `why node` or `pods`; --help has more")
	}
	kind, name, typed := strings.Cut(strings.Join(words[1:], "/"), "/")
	if !typed && kind != "node" {
		kind, name = "pod", kind
	}
	t := target{namespace: cmp.Or(namespace, defaultNamespace), name: name}
	switch kind {
	case "pod", "pods", "po":
		t.resource = "pods"
	case "service", "services", "svc":
		t.resource = "services"
	case "node", "nodes", "no":
		return checkNames(target{resource: "node", name: name})
	default:
		return target{}, fmt.Errorf("cannot explain a %q: want pod, service or node; a namespace goes after -n", kind)
	}
	if name == "" {
		return target{}, fmt.Errorf("name the %s", kind)
	}
	return checkNames(t)
}

// checkNames refuses names that could change the request's URL path.
func checkNames(t target) (target, error) {
	for _, name := range []string{t.namespace, t.name} {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			return target{}, fmt.Errorf("%q is not a name that Kubernetes allows", name)
		}
	}
	return t, nil
}
