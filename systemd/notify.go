// Package systemd owns what Keelson tells the service manager and the journal, and its unit files.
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

const statusEvery = 5 * time.Second

// A Half is the kubelet half or the proxy half.
type Half interface {
	// Healthy fails while a main loop is stuck. An outage of something else is no failure.
	Healthy() error
	// Status returns a few words for `systemctl status`.
	Status() string
}

// Supervise reports that start-up is over. Until ctx ends, it then keeps the status
// line true, and feeds the watchdog while all halves are healthy. A half that
// does not answer starves the watchdog too. Outside systemd it does nothing.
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
	every := statusEvery
	if watchdog > 0 {
		every = min(every, watchdog/4)
	}
	ticker := time.NewTicker(every)
	defer ticker.Stop()
	notify(daemon.SdNotifyReady)
	var shown string
	for wasStuck := false; ; {
		status, stuck := examine(halves)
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

func examine(halves []Half) (status string, stuck error) {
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
