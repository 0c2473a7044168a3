package objects

import (
	"context"
	"errors"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"keelson/internal/kube"
)

// CSIDriver returns the spec of a CSIDriver, or nil if there is none. The first call starts a
// watch, so a node without CSI volumes has none.
func (s *Store) CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriverSpec, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	s.mu.Lock()
	drivers := s.drivers
	if drivers == nil {
		drivers = kube.NewCache(s.client.CSIDrivers(), kube.CacheOptions[*storagev1.CSIDriver]{
			Trim:         func(driver *storagev1.CSIDriver) { driver.Annotations = nil },
			OfflineStore: s.offlineDrivers,
		})
		s.drivers = drivers
		s.spawn(func() { _ = drivers.Run(s.ctx) }) // it retries until the store stops
	}
	s.mu.Unlock()
	select {
	case <-drivers.Synced():
	case <-time.After(requestTimeout):
		return nil, errors.New("the API server has not listed the CSIDrivers yet")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if driver, ok := drivers.Get("", name); ok {
		return &driver.Spec, nil
	}
	return nil, nil
}

// VolumeAttachment reads a VolumeAttachment from the server. A node may not watch one. It is never
// saved offline: by the next boot the volume may be attached elsewhere.
func (s *Store) VolumeAttachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error) {
	return get(ctx, s.client, name, func(c *kube.Client) getter[*storagev1.VolumeAttachment] { return c.VolumeAttachments() })
}
