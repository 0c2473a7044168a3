package volumes

import (
	"context"
	"errors"
	"os"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/volumes/csi"
)

func (v *Volumes) setUpCSI(ctx context.Context, r request, asked csi.Request) (*mountedVolume, error) {
	if v.csi == nil {
		return nil, errors.New("csi volumes need an API server, and this node has none")
	}
	asked.Pod, asked.Volume = r.pod, r.volume
	if asked.PV == nil && r.asDevice {
		return nil, errors.New("an inline csi volume cannot be specified in volumeDevices")
	}
	r.state.setPlugin(asked.Plugin(), asked.Migrated)
	var u *resync
	var needsGroup bool
	var err error
	if r.previous != nil && r.previous.resync != nil {
		u = r.previous.resync
		needsGroup, err = u.republish(ctx)
	} else {
		u = &resync{busy: make(chan struct{}, 1), pod: r.pod}
		if u.published, err = v.csi.Publish(ctx, asked); err == nil {
			needsGroup, u.run = u.published.NeedsFSGroup, u.published.Resync
			u.due.Store(new(u.published.NextResync()))
		}
	}
	published := u.published
	if err == nil && needsGroup {
		err = v.applyFSGroupByPolicy(ctx, r.pod, published.Path)
	}
	if err != nil {
		return nil, err
	}
	ready := &mountedVolume{
		name: published.Name, path: published.Path, device: r.asDevice, readOnly: asked.ReadOnly, relabel: published.Relabel, resync: u,
		measure: singleFlight(published.Path, func() (statsapi.FsStats, error) { return published.Measure(r.state.podCtx) }),
	}
	places, records := published.Paths()
	ready.trackPaths(places...)
	for _, path := range records {
		if data, err := os.ReadFile(path); err == nil {
			ready.metadata = append(ready.metadata, metadataFile{path, data})
		}
	}
	return ready, nil
}
