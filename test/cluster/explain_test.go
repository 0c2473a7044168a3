package cluster

import (
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

const (
	explainedPods = 6
	explainedRows = 40
)

// explain prints what is needed to understand a failure: pods, events and the agents' logs.
func (f *fixture) explain() {
	if pods, err := f.pods.List(f.ctx, metav1.ListOptions{Limit: explainedPods}); err == nil {
		for _, pod := range pods.Items {
			status, _ := yaml.Marshal(pod.Status) // what was decoded encodes
			f.Logf("pod %s (%s) on %s, deleted at %v:\n%s", pod.Name, pod.UID, pod.Spec.NodeName, pod.DeletionTimestamp, status)
		}
	}
	if events, err := client.CoreV1().Events(f.ns).List(f.ctx, metav1.ListOptions{}); err == nil {
		slices.SortStableFunc(events.Items, func(a, b v1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
		var rows []string
		for _, e := range events.Items {
			rows = append(rows, strings.Join([]string{e.LastTimestamp.Format("15:04:05"), e.InvolvedObject.Name, e.Type, e.Reason, e.Message}, "  "))
		}
		f.Logf("events:\n%s", tail(rows))
	}
	for _, node := range nodes {
		f.Logf("the agent's log on %s ends:\n%s", node.Name, tail(lines(agentLog(node))))
	}
}

func tail(rows []string) string {
	return strings.Join(rows[max(len(rows)-explainedRows, 0):], "\n")
}

func lines(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}
