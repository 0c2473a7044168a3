// Package downward owns the downward API: the values of a fieldRef or a resourceFieldRef, for
// environment variables and volumes.
package downward

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/podspec"
)

// Field returns the value that a fieldRef selects. Addresses are taken from the
// pod's status as it stands.
func Field(pod *v1.Pod, fieldPath string) (string, error) {
	if key, ok := subscript(fieldPath, "metadata.labels"); ok {
		return pod.Labels[key], nil
	}
	if key, ok := subscript(fieldPath, "metadata.annotations"); ok {
		return pod.Annotations[key], nil
	}
	switch fieldPath {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return lines(pod.Labels), nil
	case "metadata.annotations":
		return lines(pod.Annotations), nil
	case "spec.nodeName", "spec.host": // the API still accepts the old name
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	case "status.podIP":
		return pod.Status.PodIP, nil
	case "status.hostIP":
		return pod.Status.HostIP, nil
	case "status.podIPs":
		return addresses(pod.Status.PodIPs), nil
	case "status.hostIPs":
		return addresses(pod.Status.HostIPs), nil
	default:
		return "", fmt.Errorf("unsupported fieldPath %q", fieldPath)
	}
}

// subscript finds the key in a path of the form field['key'].
func subscript(path, field string) (key string, ok bool) {
	if key, ok = strings.CutPrefix(path, field+"['"); !ok {
		return "", false
	}
	return strings.CutSuffix(key, "']")
}

// lines renders one key="value" for each entry, in order, with no final newline.
func lines(entries map[string]string) string {
	rendered := slices.Sorted(maps.Keys(entries))
	for i, key := range rendered {
		rendered[i] = key + "=" + strconv.Quote(entries[key])
	}
	return strings.Join(rendered, "\n")
}

func addresses[T v1.PodIP | v1.HostIP](all []T) string {
	ips := make([]string, len(all))
	for i, address := range all {
		ips[i] = v1.PodIP(address).IP
	}
	return strings.Join(ips, ",")
}

// Resource returns the value that a resourceFieldRef selects, in units of its
// divisor, rounded up. containerName is used when the reference names no container.
func Resource(pod *v1.Pod, containerName string, ref *v1.ResourceFieldSelector, allocatable v1.ResourceList) (string, error) {
	containerName = cmp.Or(ref.ContainerName, containerName)
	c, _ := podspec.Container(pod, containerName)
	if c == nil {
		return "", fmt.Errorf("resourceFieldRef %s: the pod has no container %q", ref.Resource, containerName)
	}
	list, suffix, _ := strings.Cut(ref.Resource, ".")
	name := v1.ResourceName(suffix)
	exposed := name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || isHugePages(name)
	if list != "limits" && list != "requests" || !exposed {
		return "", fmt.Errorf("unsupported container resource %q", ref.Resource)
	}
	amount := c.Resources.Requests[name]
	if list == "limits" {
		amount = limit(pod, c, name, allocatable)
	}
	divisor := ref.Divisor
	if divisor.Sign() <= 0 {
		divisor = *resource.NewQuantity(1, resource.DecimalSI)
	}
	units, per := amount.Value(), divisor.Value()
	if name == v1.ResourceCPU {
		units, per = amount.MilliValue(), divisor.MilliValue()
	}
	if per <= 0 {
		return "", fmt.Errorf("resourceFieldRef %s: the divisor %s is too large", ref.Resource, divisor.String())
	}
	return strconv.FormatInt(units/per+min(units%per, 1), 10), nil
}

func isHugePages(name v1.ResourceName) bool {
	return strings.HasPrefix(string(name), v1.ResourceHugePagesPrefix)
}

// limit returns a container's effective limit: its own, else its pod's, else the node's
// allocatable. Huge pages have no such fallback, because a container gets none unless it asks.
func limit(pod *v1.Pod, c *v1.Container, name v1.ResourceName, allocatable v1.ResourceList) resource.Quantity {
	if own := c.Resources.Limits[name]; !own.IsZero() || isHugePages(name) {
		return own
	}
	if pod.Spec.Resources != nil {
		if shared := pod.Spec.Resources.Limits[name]; !shared.IsZero() {
			return shared
		}
	}
	return allocatable[name]
}
