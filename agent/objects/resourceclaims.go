package objects

import (
	"context"

	resourcev1 "k8s.io/api/resource/v1"

	"keelson/internal/kube"
)

// ResourceClaim reads a ResourceClaim from the server. A node may not watch one.
func (s *Store) ResourceClaim(ctx context.Context, namespace, name string) (*resourcev1.ResourceClaim, error) {
	return get(ctx, s.client, name, func(c *kube.Client) getter[*resourcev1.ResourceClaim] { return c.ResourceClaims(namespace) })
}
