package objects

import (
	"context"
	"errors"
	"fmt"
	"time"

	v1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/kube"
)

// CSIDriver returns the settings of a driver, or nil if it has none. The first call
// starts a watch, which a node without CSI volumes never pays for.
func (s *Store) CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriverSpec, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	s.mu.Lock()
	drivers := s.drivers
	if drivers == nil {
		drivers = kube.NewMirror(s.client.CSIDrivers(), kube.MirrorOptions[*storagev1.CSIDriver]{
			Trim:  func(driver *storagev1.CSIDriver) { driver.Annotations = nil },
			Shelf: s.driverShelf,
		})
		s.drivers = drivers
		s.spawn(func() { _ = drivers.Run(s.life) }) // it retries until the store stops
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

// VolumeAttachment reads a VolumeAttachment from the server. A node may not watch one.
// It is never kept: by the next boot the volume may be attached elsewhere.
func (s *Store) VolumeAttachment(ctx context.Context, name string) (*storagev1.VolumeAttachment, error) {
	return get(ctx, s.client, name, func(c *kube.Client) getter[*storagev1.VolumeAttachment] { return c.VolumeAttachments() })
}

// UpdateClaimStatus writes a claim's status, unless the claim has changed since it was read.
func (s *Store) UpdateClaimStatus(ctx context.Context, claim *v1.PersistentVolumeClaim) (*v1.PersistentVolumeClaim, error) {
	if s.client == nil {
		return nil, errNoServer
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	stored, err := s.client.PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	if err != nil {
		return nil, fmt.Errorf("write the status of PVC %s/%s: %w", claim.Namespace, claim.Name, err)
	}
	return stored, nil
}
