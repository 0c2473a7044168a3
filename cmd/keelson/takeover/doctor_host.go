package takeover

import (
	"context"
	"fmt"

	"keelson/internal/safepath"
)

// oldestSystemd is the first whose systemd-run has --collect, which the drop-in uses.
const oldestSystemd = 236

// checkHost checks that the kernel, and the systemd of a unit that would be switched, are not too old.
func (s *survey) checkHost(ctx context.Context) {
	if s.require("kernel", safepath.Supported(), "boot a newer kernel, or allow the call in this container's seccomp profile; Keelson would not start") {
		s.pass("kernel", "it has the system calls that volumes need")
	}
	if s.unit != nil {
		banner, _ := s.systemctl(ctx, "--version") // without one, the checks of the unit say what is wrong
		s.require("kubelet", checkSystemdVersion(banner), "upgrade the host, or start keelson in place of the kubelet by hand")
	}
}

// checkSystemdVersion judges the output of "systemctl --version". One that names no version passes.
func checkSystemdVersion(banner string) error {
	var version int
	if _, err := fmt.Sscanf(banner, "systemd %d", &version); err == nil && version < oldestSystemd {
		return fmt.Errorf("systemd %d is too old: \"keelson install\" needs %d or later", version, oldestSystemd)
	}
	return nil
}
