package safepath

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Supported returns what the kernel lacks for this package, or nil. It tries the system calls, since distributions
// backport them and a seccomp filter can withhold them.
func Supported() error {
	opened, err := unix.Openat2(unix.AT_FDCWD, "/", &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS})
	if err != nil {
		return fmt.Errorf("%w: openat2: %w", errOldKernel, err)
	}
	defer func() { _ = unix.Close(opened) }()
	var stat unix.Statx_t
	if err := unix.Statx(opened, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat); err != nil {
		return fmt.Errorf("%w: statx: %w", errOldKernel, err)
	}
	return checkStatx(&stat)
}

func checkStatx(stat *unix.Statx_t) error {
	switch {
	case stat.Attributes_mask&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return fmt.Errorf("%w: statx lacks STATX_ATTR_MOUNT_ROOT", errOldKernel)
	case stat.Mask&unix.STATX_MNT_ID == 0:
		return fmt.Errorf("%w: statx lacks STATX_MNT_ID", errOldKernel)
	}
	return nil
}
