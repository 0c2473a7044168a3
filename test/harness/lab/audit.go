package lab

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"time"
)

const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: %[1]s, userGroups: ["system:nodes"]}
  - {level: %[1]s, users: ["system:kube-proxy"]}
`

func (c *Cluster) auditPolicy() string { return filepath.Join(c.Dir, "audit.yaml") }
func (c *Cluster) auditLog() string    { return filepath.Join(c.Dir, "audit.log") }

func (c *Cluster) writeAuditPolicy(on bool) error {
	level := "None"
	if on {
		level = "Metadata"
	}
	return os.WriteFile(c.auditPolicy(), fmt.Appendf(nil, auditPolicy, level), 0o644)
}

// A Request is a call of an agent's, as the API server saw it.
type Request struct {
	Verb, Resource, Subresource, URI string
	// Ended is zero for a watch that is still open.
	Began, Ended time.Time
}

// Requests returns what the agents have asked of the API server, in a cluster started with Options.Audit.
func (c *Cluster) Requests() ([]Request, error) {
	text, err := os.ReadFile(c.auditLog())
	if err != nil {
		return nil, err
	}
	var requests []Request
	index := map[string]int{}
	// The last line may be half written.
	for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) {
		var entry struct {
			AuditID, Stage, Verb, RequestURI         string
			ObjectRef                                struct{ Resource, Subresource string }
			RequestReceivedTimestamp, StageTimestamp time.Time
		}
		if err := json.Unmarshal(line, &entry); err != nil {
			return nil, fmt.Errorf("%s: %w", c.auditLog(), err)
		}
		if _, seen := index[entry.AuditID]; !seen {
			index[entry.AuditID] = len(requests)
			requests = append(requests, Request{
				Verb: entry.Verb, Resource: entry.ObjectRef.Resource, Subresource: entry.ObjectRef.Subresource,
				URI: entry.RequestURI, Began: entry.RequestReceivedTimestamp,
			})
		}
		if entry.Stage != "ResponseStarted" {
			requests[index[entry.AuditID]].Ended = entry.StageTimestamp
		}
	}
	return requests, nil
}
