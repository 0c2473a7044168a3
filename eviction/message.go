package eviction

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// evictionMessage returns the message and the event's annotations for evicting the first
// of ranked. The message begins with the sentences that alerts and tools match on.
func evictionMessage(t metThreshold, ranked []candidate) (string, map[string]string) {
	first, name, format := ranked[0], t.signal.resource(), t.signal.Format
	annotations := map[string]string{"starved_resource": string(name)}
	level := t.level.of(t.capacity)
	text := fmt.Sprintf("The node was low on resource: %s. Threshold quantity: %s, available: %s. ", name, format(level), format(t.available))
	const consumer = "%s %s was using %s, request is %s, has larger consumption of %s. "
	if own := first.pod.Spec.Resources; name == v1.ResourceMemory && own != nil && !own.Requests.Memory().IsZero() {
		text += fmt.Sprintf(consumer, "Pod", first.pod.Name, format(first.used), own.Requests.Memory(), name)
		annotations["offending_pod"], annotations["offending_pod_usage"] = first.pod.Name, format(first.used)
	}
	var offenders, usages []string
	for _, stats := range first.stats.Containers {
		container, _ := podspec.Container(first.pod, stats.Name)
		if container == nil || name == inodes || name == pids {
			continue
		}
		if used, request := containerUsage(name, t.observation, stats), container.Resources.Requests[name]; used > request.Value() {
			text += fmt.Sprintf(consumer, "Container", stats.Name, format(used), &request, name)
			offenders, usages = append(offenders, stats.Name), append(usages, format(used))
		}
	}
	annotations["offending_containers"], annotations["offending_containers_usage"] = strings.Join(offenders, ","), strings.Join(usages, ",")

	kind := "hard threshold"
	if !t.hard() {
		kind = fmt.Sprintf("soft threshold for over %s", t.grace)
	}
	text += fmt.Sprintf("Signal %s, with a capacity of %s, fell below its %s", t.signal, format(t.capacity), kind)
	if t.available >= level {
		text += fmt.Sprintf(", and the minimum reclaim asks for %s", format(t.target(t.observation)))
	}
	return text + ". This pod was chosen because " + rankReason(t.signal, ranked) + ".", annotations
}

// rankReason says which rule put the first pod ahead of the second. It names no other
// pod, since the reader may have no right to see that one.
func rankReason(signal Signal, ranked []candidate) string {
	first, name := ranked[0], signal.resource()
	use := fmt.Sprintf("it used %s against a request of %s", signal.Format(first.used), signal.Format(first.request))
	most := "was furthest above its request"
	switch {
	case name == pids:
		use, most = fmt.Sprintf("it ran %d processes", first.used), "ran the most"
	case name == inodes:
		use, most = fmt.Sprintf("it used %d inodes", first.used), "used the most"
	case first.excess() <= 0:
		most = "was closest to its request"
	}
	if len(ranked) == 1 {
		return "it was the only pod that could be evicted; " + use
	}
	if name != pids && name != inodes && first.excess() <= 0 {
		use = "no pod that could be evicted was above its request; " + use
	}
	switch {
	case name != pids && first.excess() > 0 && ranked[1].excess() <= 0:
		return use + ", and no other pod that could be evicted was above its request"
	case first.priority < ranked[1].priority:
		return fmt.Sprintf("%s, and had the lowest priority (%d) of the pods in question", use, first.priority)
	}
	return fmt.Sprintf("%s, and %s among the pods of the lowest priority (%d)", use, most, first.priority)
}
