package volumes

import (
	"context"
	"errors"
	"os"

	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/volumes/csi"
)

func (v *Volumes) setUpCSI(ctx context.Context, r request, asked csi.Request) (*prepared, error) {
	if v.csi == nil {
		return nil, errors.New("csi volumes need an API server, and this node has none")
	}
	asked.Pod, asked.Volume = r.pod, r.volume
	if asked.PV == nil && r.asDevice {
		return nil, errors.New("an inline csi volume cannot be specified in volumeDevices")
	}
	r.slot.label(asked.Plugin(), asked.Migrated)
	var u *upkeep
	var needsGroup bool
	var err error
	if r.before != nil && r.before.upkeep != nil {
		u = r.before.upkeep
		needsGroup, err = u.publishAgain(ctx)
	} else {
		u = &upkeep{busy: make(chan struct{}, 1), pod: r.pod}
		if u.published, err = v.csi.Publish(ctx, asked); err == nil {
			needsGroup, u.tend = u.published.NeedsGroup, u.published.Tend
			u.due.Store(new(u.published.Due()))
		}
	}
	published := u.published
	if err == nil && needsGroup {
		err = v.applyFSGroupByPolicy(ctx, r.pod, published.Path)
	}
	if err != nil {
		return nil, err
	}
	ready := &prepared{
		name: published.Name, path: published.Path, device: r.asDevice, readOnly: asked.ReadOnly, relabel: published.Relabel, upkeep: u,
		measure: shareMeasure(published.Path, func() (statsapi.FsStats, error) { return published.Measure(r.slot.life) }),
	}
	places, records := published.Paths()
	ready.expect(places...)
	for _, path := range records {
		if data, err := os.ReadFile(path); err == nil {
			ready.records = append(ready.records, recordFile{path, data})
		}
	}
	return ready, nil
}
