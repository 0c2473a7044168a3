package takeover

import (
	"context"
	"encoding/json"
	"fmt"

	utilversion "k8s.io/apimachinery/pkg/util/version"

	"keelson/internal/version"
)

const (
	// sameHashSince is the first minor release whose kubelet computes a container's hash as Keelson does.
	sameHashSince = 31
	// maxSkew is how many minor releases a node may be behind its API server.
	maxSkew = 3
)

func (s *survey) checkVersions(ctx context.Context) {
	var server struct{ GitVersion string }
	body, err := s.asNode.raw().Get().AbsPath("/version").DoRaw(ctx)
	if err == nil {
		err = json.Unmarshal(body, &server)
	}
	if err == nil {
		err = s.compareVersions(s.node.Status.NodeInfo.KubeletVersion, server.GitVersion)
	}
	if err != nil {
		s.add(warn, "version", "not checked: "+err.Error(), `compare "kubectl version" and "kubelet --version" with `+version.Kubernetes)
	}
}

// compareVersions compares the node's current agent and its API server with the release that Keelson implements.
func (r *report) compareVersions(agent, server string) error {
	var minors []uint
	for _, text := range []string{version.Kubernetes, agent, server} {
		parsed, err := utilversion.ParseGeneric(text)
		if err != nil {
			return err
		}
		minors = append(minors, parsed.Minor())
	}
	own, agentMinor, serverMinor := minors[0], minors[1], minors[2]
	before := len(r.Findings)
	switch {
	case agentMinor < sameHashSince:
		r.add(fail, "version", fmt.Sprintf("the kubelet is %s, so the switch would restart every container, and so would the way back", agent),
			fmt.Sprintf("upgrade the kubelet to 1.%d first", own))
	case agentMinor != own:
		r.add(warn, "version", fmt.Sprintf("the kubelet is %s and Keelson behaves as 1.%d, so the switch also changes the node's release", agent, own),
			"try a node that you can drain first")
	}
	if serverMinor < own || serverMinor > own+maxSkew {
		r.add(fail, "version", fmt.Sprintf("the API server is %s, and a node of 1.%d needs 1.%[2]d to 1.%d", server, own, own+maxSkew),
			"stay on stock while the control plane is outside that range")
	}
	if len(r.Findings) == before {
		r.pass("version", "the node is at %s, and the API server at %s", agent, server)
	}
	return nil
}
