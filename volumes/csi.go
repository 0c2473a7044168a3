package volumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
	"k8s.io/utils/ptr"

	"keelson/volumes/csi"
	"keelson/volumes/internal/disk"
)

func (v *Volumes) setUpInlineCSI(ctx context.Context, r request) (*mountedVolume, error) {
	return v.setUpCSI(ctx, r, csi.Request{ReadOnly: ptr.Deref(r.volume.CSI.ReadOnly, false)})
}

func (v *Volumes) setUpCSIPV(ctx context.Context, r request, b binding) (*mountedVolume, error) {
	return v.setUpCSI(ctx, r, csi.Request{PV: b.pv, Claim: b.claim, ReadOnly: r.mountsReadOnly(), Migrated: b.migrated})
}

func (v *Volumes) hasCSIPV(pod types.UID, name string) bool {
	return v.csi != nil && v.csi.MayBePublished(pod, name)
}

func (v *Volumes) setUpCSI(ctx context.Context, r request, publish csi.Request) (*mountedVolume, error) {
	if v.csi == nil {
		return nil, errors.New("csi volumes need an API server, and this node has none")
	}
	publish.Pod, publish.Volume = r.pod, r.volume
	if publish.PV == nil && r.asDevice {
		return nil, errors.New("an inline csi volume cannot be specified in volumeDevices")
	}
	r.state.setPlugin(pluginName(publish.Plugin()), publish.Migrated)
	var rs *resync
	var needsFSGroup bool
	var err error
	if r.previous != nil && r.previous.resync != nil {
		rs = r.previous.resync
		needsFSGroup, err = rs.republish(ctx)
	} else {
		rs = &resync{busy: semaphore.NewWeighted(1), pod: r.pod}
		if rs.published, err = v.csi.SetUp(ctx, publish); err == nil {
			needsFSGroup, rs.run = rs.published.NeedsFSGroup, rs.published.Resync
			rs.due.Store(new(rs.published.NextResync()))
		}
	}
	published := rs.published
	if err == nil && needsFSGroup {
		err = v.applyFSGroupByPolicy(ctx, r.pod, published.Path)
	}
	if err != nil {
		return nil, err
	}
	ready := &mountedVolume{
		Name: published.Name, Path: published.Path, Device: r.asDevice, ReadOnly: publish.ReadOnly, Relabel: published.Relabel, resync: rs,
		measure: singleFlight(published.Path, func() (statsapi.FsStats, error) { return published.Measure(r.state.podCtx) }),
	}
	paths, volData := published.Paths()
	ready.trackPaths(paths...)
	for _, path := range volData {
		if data, err := os.ReadFile(path); err == nil {
			ready.metadata = append(ready.metadata, metadataFile{path, data})
		} else if r.previous != nil {
			// Whatever unmounted the volume has removed the file too, so the next check restores it.
			if i := slices.IndexFunc(r.previous.metadata, func(m metadataFile) bool { return m.path == path }); i >= 0 {
				ready.metadata = append(ready.metadata, r.previous.metadata[i])
			}
		}
	}
	return ready, nil
}

// tearDownCSIWithoutDriver is for a node without an API server, which runs no CSI drivers. It succeeds only if nothing is
// left of the volume but its directory. Otherwise the driver must unpublish it, and needs the vol_data.json there.
func (v *Volumes) tearDownCSIWithoutDriver(_ context.Context, d volumeDir) error {
	dir := v.layout.path(d)
	mounts, err := disk.Mounts(dir, mountinfo.PrefixFilter)
	if err != nil {
		return err
	}
	if len(mounts) == 0 {
		if info, err := os.Stat(dir); err != nil || info.Mode()&fs.ModeDevice == 0 {
			return nil
		}
	}
	return fmt.Errorf("%s is still in place, and csi volumes need an API server", dir)
}
