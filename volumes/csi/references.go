package csi

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
)

// checkNoOtherMounts refuses a staging path whose file system is also mounted elsewhere, by
// hand or for a pod whose record is lost. Once unstaged, it would be detached while in use.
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

// references returns the other places at which a stage is mounted. A stage is known by the end
// of its path, since the root folder may be a link, or may show in several places.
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
			// Two volumes on one export would each wait for the other for ever.
			return nil
		default:
			others = append(others, mount.Mountpoint)
		}
	}
	return others
}
