package labtest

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
func (f *Fixture) explain() {
	if pods, err := f.Pods.List(f.Ctx, metav1.ListOptions{Limit: explainedPods}); err == nil {
		for _, pod := range pods.Items {
			status, _ := yaml.Marshal(pod.Status) // what was decoded encodes
			f.Logf("pod %s (%s) on %s, deleted at %v:\n%s", pod.Name, pod.UID, pod.Spec.NodeName, pod.DeletionTimestamp, status)
		}
	}
	if events, err := f.Client.CoreV1().Events(f.NS).List(f.Ctx, metav1.ListOptions{}); err == nil {
		slices.SortStableFunc(events.Items, func(a, b v1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
		var rows []string
		for _, e := range events.Items {
			rows = append(rows, strings.Join([]string{e.LastTimestamp.Format("15:04:05"), e.InvolvedObject.Name, e.Type, e.Reason, e.Message}, "  "))
		}
		f.Logf("events:\n%s", tail(rows))
	}
	for _, node := range f.Cluster.Nodes {
		f.Logf("the agent's log on %s ends:\n%s", node.Name, tail(Lines(AgentLog(node))))
	}
}

func tail(rows []string) string {
	return strings.Join(rows[max(len(rows)-explainedRows, 0):], "\n")
}

func Lines(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' })
}
