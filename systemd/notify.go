// Package systemd owns what Keelson tells the service manager, and its unit file.
package systemd

import (
	"log/slog"

	"github.com/coreos/go-systemd/v22/daemon"
)

// Ready reports that start-up is over, with a line for `systemctl status`.
// Outside systemd it does nothing.
func Ready(status string) { notify(daemon.SdNotifyReady + "\nSTATUS=" + status) }

// Stopping reports that Keelson is on its way out.
func Stopping() { notify(daemon.SdNotifyStopping + "\nSTATUS=Stopping; pods keep running") }

func notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		slog.Warn("Cannot notify systemd", "err", err)
	}
}
