package downward

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/podspec"
)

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
	if list != "limits" && list != "requests" || !exposed(name) {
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

func exposed(name v1.ResourceName) bool {
	return name == v1.ResourceCPU || name == v1.ResourceMemory || name == v1.ResourceEphemeralStorage || isHugePages(name)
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
