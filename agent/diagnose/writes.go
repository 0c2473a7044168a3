package diagnose

import (
	"fmt"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/diagnosis"
	"keelson/internal/writes"
)

// writesOf picks a pod's failures. The API knows a static pod by its name, under another UID.
func writesOf(pod *v1.Pod, all []writes.Failure) []writes.Failure {
	return slices.DeleteFunc(slices.Clone(all), func(f writes.Failure) bool {
		return f.Pod != pod.UID && (f.Target != writes.API || f.Pod != "" || f.Object != pod.Namespace+"/"+pod.Name)
	})
}

// withFailingWrites adds a step for the oldest failure of each kind.
func withFailingWrites(report diagnosis.Report, failures []writes.Failure, now time.Time) diagnosis.Report {
	c, count := chain{report, now}, map[string]int{}
	for _, f := range failures {
		count[f.Kind]++
	}
	for _, f := range failures {
		if count[f.Kind] == 0 {
			continue
		}
		subject := f.String()
		if others := count[f.Kind] - 1; others > 0 {
			subject += fmt.Sprintf(" and %d more", others)
		}
		delete(count, f.Kind)
		problem := &diagnosis.Problem{
			Summary: fmt.Sprintf("a write to %s has failed %d times in %s: %s", f.Target, f.Tries, diagnosis.FormatDuration(now.Sub(f.Since)), subject),
			Cause:   f.Err.Error(), Remedy: "Keelson keeps trying; remove the cause on the node",
		}
		if f.Target == writes.API {
			problem.Remedy = "Keelson keeps trying; look at the API server, its admission policies and webhooks, and this node's rights"
		}
		c.add(c.span("write "+f.Kind, diagnosis.Failed, f.Since, time.Time{}, f.Err.Error()), problem)
	}
	return c.Report
}
