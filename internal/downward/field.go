// Package downward owns the downward API: the values of a fieldRef or a resourceFieldRef, for
// environment variables and volumes.
package downward

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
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
