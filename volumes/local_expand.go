package volumes

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	mountutils "k8s.io/mount-utils"
	"k8s.io/utils/exec"

	"keelson/volumes/csi"
)

const (
	// expansionRetry is how often a claim is read after a failure, or while the device has grown and
	// no expansion is requested yet.
	expansionRetry = time.Minute
	// expansionCheck is how often a claim and its PersistentVolume are read otherwise.
	expansionCheck = 5 * time.Minute
	// never is the resync interval of a read-only volume, which cannot be expanded.
	never = 100 * 365 * 24 * time.Hour
)

// A localExpansion grows a local volume's file system when its PersistentVolume becomes larger than its claim. A node
// may watch neither object, so it reads them periodically, when the pod is edited, and after the device has grown.
type localExpansion struct {
	volumes *Volumes
	request request
	pv      *v1.PersistentVolume
	// sectors is the device's size when the volume was last set up or expanded. It is empty for a directory.
	sectors string
}

// expandLocal expands the volume now if the claim asks for it, and returns the resync that does so
// later. A failure leaves the volume usable.
func (v *Volumes) expandLocal(ctx context.Context, r request, b *binding) *resync {
	if r.previous != nil && r.previous.resync != nil {
		return r.previous.resync
	}
	e := &localExpansion{volumes: v, request: r, pv: b.pv}
	rs := &resync{run: e.resync, busy: semaphore.NewWeighted(1), pod: r.pod}
	// Only a device has a global mount. Do not stat a directory, which may be on a file server that hangs.
	if isMountPoint(v.layout.localGlobalMount(b.pv.Name)) || r.asDevice {
		e.sectors = deviceSize(b.pv.Spec.Local.Path)
		rs.grown = func() bool { return e.sectors != deviceSize(b.pv.Spec.Local.Path) }
	}
	rs.due.Store(new(e.expand(ctx, b.claim, b.pv)))
	return rs
}

func (e *localExpansion) resync(ctx context.Context) (next time.Time) {
	claim, pv, err := e.volumes.boundVolume(ctx, e.request.pod, e.request.volume)
	if err != nil || pv.UID != e.pv.UID {
		return time.Now().Add(expansionRetry)
	}
	return e.expand(ctx, claim, pv)
}

func (e *localExpansion) expand(ctx context.Context, claim *v1.PersistentVolumeClaim, pv *v1.PersistentVolume) (next time.Time) {
	v, r, device := e.volumes, e.request, e.pv.Spec.Local.Path
	expanded, sectors := csi.Expanded(claim, pv), e.sectors
	if sectors != "" {
		sectors = deviceSize(device)
	}
	switch {
	case r.mountsReadOnly():
		e.sectors = sectors
		return time.Now().Add(never)
	case expanded == nil && sectors == e.sectors:
		return time.Now().Add(expansionCheck)
	case expanded == nil:
		return time.Now().Add(expansionRetry)
	}
	var err error
	if sectors != "" && !r.asDevice {
		err = e.resize(ctx, device)
	}
	if err == nil {
		_, err = v.options.Objects.UpdateClaimStatus(ctx, claim, expanded)
	}
	if err != nil {
		v.warn(r.pod, "VolumeResizeFailed", fmt.Sprintf("NodeExpandVolume.NodeExpandVolume failed for volume %q : %v", pv.Name, err))
		return time.Now().Add(expansionRetry)
	}
	e.sectors = sectors
	v.options.Event(r.pod, v1.EventTypeNormal, "FileSystemResizeSuccessful", fmt.Sprintf("MountVolume.NodeExpandVolume succeeded for volume %q %s", pv.Name, v.options.Node().Name))
	return time.Now().Add(expansionCheck)
}

func (e *localExpansion) resize(ctx context.Context, device string) error {
	unlock, err := e.volumes.lockPV(ctx, e.pv.Name)
	if err != nil {
		return err
	}
	defer unlock()
	_, err = mountutils.NewResizeFs(exec.New()).Resize(device, e.volumes.layout.volume(e.request.pod.UID, localPlugin, e.pv.Name))
	return err
}

// deviceSize returns a block device's size as sysfs has it, or "" for any other path. It does not open the device.
func deviceSize(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFBLK {
		return ""
	}
	text, _ := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/size", unix.Major(stat.Rdev), unix.Minor(stat.Rdev)))
	return string(text)
}
