package kube

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "k8s.io/api/core/v1"
	apiversion "k8s.io/apimachinery/pkg/version"

	"keelson/internal/version"
)

// newConnectionKey marks the context of a request that must not share a connection.
type newConnectionKey struct{}

// Version returns the API server's version, or the older release that it emulates. With newConnection, a client from
// Connect asks on a connection of its own, which a load balancer may lead to another API server.
func (c *Client) Version(ctx context.Context, newConnection bool) (version.Kubernetes, error) {
	if newConnection {
		ctx = context.WithValue(ctx, newConnectionKey{}, true)
	}
	body, err := c.groups[v1.SchemeGroupVersion].Get().AbsPath("/version").SetHeader("Accept", "application/json").Throttle(nil).DoRaw(ctx)
	if err != nil {
		return version.Kubernetes{}, err
	}
	var info apiversion.Info
	if err := json.Unmarshal(body, &info); err != nil {
		return version.Kubernetes{}, fmt.Errorf("read /version: %w", err)
	}
	server, err := version.Parse(info.GitVersion)
	if emulated, bad := version.Parse(info.EmulationMajor + "." + info.EmulationMinor); bad == nil && emulated.Release < server.Release {
		return emulated, err
	}
	return server, err
}
