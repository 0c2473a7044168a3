package spec

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"strconv"

	v1 "k8s.io/api/core/v1"
)

// The labels that tie a sandbox or container to its pod.
const (
	LabelPodName       = "io.kubernetes.pod.name"
	LabelPodNamespace  = "io.kubernetes.pod.namespace"
	LabelPodUID        = "io.kubernetes.pod.uid"
	LabelContainerName = "io.kubernetes.container.name"
)

const (
	annotationHash             = "io.kubernetes.container.hash"
	annotationRestartCount     = "io.kubernetes.container.restartCount"
	annotationMessagePath      = "io.kubernetes.container.terminationMessagePath"
	annotationMessagePolicy    = "io.kubernetes.container.terminationMessagePolicy"
	annotationPreStop          = "io.kubernetes.container.preStopHandler"
	annotationPorts            = "io.kubernetes.container.ports"
	annotationTerminationGrace = "io.kubernetes.pod.terminationGracePeriod"
	annotationDeletionGrace    = "io.kubernetes.pod.deletionGracePeriod"
)

// Recorded is the part of a container's spec that is stored in its CRI annotations: enough to terminate it
// gracefully when its pod's spec is gone.
type Recorded struct {
	Hash                     string
	RestartCount             int32
	TerminationMessagePath   string
	TerminationMessagePolicy v1.TerminationMessagePolicy
	PreStop                  *v1.LifecycleHandler
	Ports                    []v1.ContainerPort
	GracePeriod              *int64
}

// Hash identifies the parts of a container's spec whose change needs a restart.
func Hash(c *v1.Container) string {
	// Strings always marshal, and a hash never fails to write.
	identity, _ := json.Marshal(map[string]string{"image": c.Image, "name": c.Name})
	sum := fnv.New32a()
	_, _ = fmt.Fprintf(sum, "([]uint8)%d", identity)
	return strconv.FormatUint(uint64(sum.Sum32()), 16)
}

// ReadAnnotations decodes a container's annotations. One that is missing or
// malformed leaves its field zero.
func ReadAnnotations(annotations map[string]string) Recorded {
	return Recorded{
		Hash:                     annotations[annotationHash],
		RestartCount:             decode[int32](annotations[annotationRestartCount]),
		TerminationMessagePath:   annotations[annotationMessagePath],
		TerminationMessagePolicy: v1.TerminationMessagePolicy(annotations[annotationMessagePolicy]),
		PreStop:                  decode[*v1.LifecycleHandler](annotations[annotationPreStop]),
		Ports:                    decode[[]v1.ContainerPort](annotations[annotationPorts]),
		GracePeriod:              cmp.Or(decode[*int64](annotations[annotationDeletionGrace]), decode[*int64](annotations[annotationTerminationGrace])),
	}
}

func decode[T any](text string) T {
	var value, zero T
	if text == "" || json.Unmarshal([]byte(text), &value) != nil {
		return zero
	}
	return value
}

func podLabels(pod *v1.Pod) map[string]string {
	return map[string]string{
		LabelPodName:      pod.Name,
		LabelPodNamespace: pod.Namespace,
		LabelPodUID:       string(pod.UID),
	}
}

func containerAnnotations(pod *v1.Pod, c *v1.Container, attempt uint32) map[string]string {
	annotations := map[string]string{
		annotationHash:          Hash(c),
		annotationRestartCount:  strconv.FormatUint(uint64(attempt), 10),
		annotationMessagePath:   c.TerminationMessagePath,
		annotationMessagePolicy: string(c.TerminationMessagePolicy),
	}
	encode := func(key string, value any) {
		text, _ := json.Marshal(value) // Values that were decoded from the API always marshal.
		if string(text) != "null" && string(text) != "[]" {
			annotations[key] = string(text)
		}
	}
	encode(annotationDeletionGrace, pod.DeletionGracePeriodSeconds)
	encode(annotationTerminationGrace, pod.Spec.TerminationGracePeriodSeconds)
	encode(annotationPreStop, cmp.Or(c.Lifecycle, &v1.Lifecycle{}).PreStop)
	encode(annotationPorts, c.Ports)
	return annotations
}
