package csi

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// checkNoOtherMounts fails if the staged file system is also mounted elsewhere, by hand or for a
// pod whose vol_data.json is lost. After an unstage it would be detached while in use.
func checkNoOtherMounts(staging string) error {
	if !mayBeMounted(staging) {
		return nil
	}
	mounts, err := mountinfo.GetMounts(nil)
	if err != nil {
		return err
	}
	if others := references(mounts, staging); len(others) > 0 {
		return fmt.Errorf("%s is still mounted by other references %q", staging, others)
	}
	return nil
}

// references returns the other mount points of a staged file system. It matches the staging path
// by its suffix, because the root directory may be a symlink, or be mounted in several places.
func references(mounts []*mountinfo.Info, staging string) (others []string) {
	stages := filepath.Join("/plugins", Plugin) + "/"
	own := staging[strings.LastIndex(staging, stages):]
	var staged *mountinfo.Info
	for _, mount := range mounts {
		if strings.HasSuffix(mount.Mountpoint, own) {
			staged = mount
		}
	}
	for _, mount := range mounts {
		switch {
		case staged == nil, mount.Major != staged.Major, mount.Minor != staged.Minor, mount.Root != staged.Root, strings.Contains(mount.Mountpoint, own):
		case strings.Contains(mount.Mountpoint, stages):
			// Two volumes staged from one export would block each other's unstage for ever.
			return nil
		default:
			others = append(others, mount.Mountpoint)
		}
	}
	return others
}
