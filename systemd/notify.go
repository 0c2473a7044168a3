// Package systemd owns Keelson's sd_notify messages (readiness, status and watchdog), its logging to the
// journal, and its unit files.
package systemd

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/coreos/go-systemd/v22/daemon"
)

const statusInterval = 5 * time.Second

// A Half is the kubelet half or the proxy half.
type Half interface {
	// Healthy fails while a main loop is stuck. An outage of something else is no failure.
	Healthy() error
	// Status returns a few words for `systemctl status`.
	Status() string
}

// Supervise tells systemd that start-up is complete. Until ctx ends, it then updates the status line, and
// pings the watchdog while all halves are healthy. A call to a half that blocks stops the pings too. Outside
// systemd it does nothing.
func Supervise(ctx context.Context, halves ...Half) {
	if os.Getenv("NOTIFY_SOCKET") == "" {
		return
	}
	watchdog, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		slog.Warn("Cannot read the watchdog's settings", "err", err)
	}
	supervise(ctx, watchdog, notify, halves)
}

func supervise(ctx context.Context, watchdog time.Duration, notify func(string), halves []Half) {
	interval := statusInterval
	if watchdog > 0 {
		interval = min(interval, watchdog/4)
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	notify(daemon.SdNotifyReady)
	var shown string
	for wasStuck := false; ; {
		status, stuck := checkHealth(halves)
		if status != shown {
			shown = status
			notify("STATUS=" + status)
		}
		switch {
		case stuck == nil && watchdog > 0:
			notify(daemon.SdNotifyWatchdog)
		case stuck != nil && !wasStuck:
			slog.Error("Keelson is stuck, and has stopped feeding systemd's watchdog", "err", stuck)
		}
		wasStuck = stuck != nil
		select {
		case <-ticker.C:
		case <-ctx.Done():
			notify(daemon.SdNotifyStopping + "\nSTATUS=Stopping")
			return
		}
	}
}

func checkHealth(halves []Half) (status string, stuck error) {
	var parts []string
	for _, half := range halves {
		stuck = errors.Join(stuck, half.Healthy())
		parts = append(parts, half.Status())
	}
	status = strings.Join(parts, "; ")
	if stuck != nil {
		status = "Stuck: " + stuck.Error()
	}
	// A line break would start another assignment, and systemd drops a message of over 4 KiB.
	printable := []rune(strings.Join(strings.FieldsFunc(status, unicode.IsControl), " "))
	return string(printable[:min(len(printable), 300)]), stuck
}

func notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		slog.Warn("Cannot notify systemd", "err", err)
	}
}
