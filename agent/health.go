package agent

import (
	"fmt"

	v1 "k8s.io/api/core/v1"
)

// Healthy fails when the runtime has not been listed for too long.
func (a *Agent) Healthy() error { return a.pods.healthy() }

// Status returns a few words for the service manager.
func (a *Agent) Status() string {
	state := "Ready"
	if c := readyCondition(a.node.Current()); c.Status != v1.ConditionTrue {
		state = "NotReady (" + c.Message + ")"
	}
	select {
	case <-a.node.Synced():
	default:
		state += ", waiting for the API server"
	}
	return fmt.Sprintf("%s; pods: %d", state, len(a.pods.pool.Active()))
}

func readyCondition(node *v1.Node) v1.NodeCondition {
	for _, c := range node.Status.Conditions {
		if c.Type == v1.NodeReady {
			return c
		}
	}
	return v1.NodeCondition{}
}
