package cgroup

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const (
	systemdTimeout  = 30 * time.Second
	microsPerSecond = 1_000_000
)

// A sliceClient starts, changes and stops systemd slices.
type sliceClient interface {
	// Start makes a slice active with these properties, whether or not it exists.
	Start(unit string, properties []systemd.Property) error
	// Set changes the properties of a slice until it stops.
	Set(unit string, properties []systemd.Property) error
	// Stop ends a slice, if it exists.
	Stop(unit string) error
	// RootProperties returns the properties of the root slice, which are those that any slice can have.
	RootProperties() (map[string]any, error)
}

// checkSystemd looks for the newest of the properties that this node uses. It asks for no version, since distributions
// backport them.
func checkSystemd(client sliceClient, v2 bool, period time.Duration) error {
	known, err := client.RootProperties()
	if err != nil {
		slog.Warn("Cannot tell whether systemd is new enough", "err", err)
		return nil
	}
	if _, found := known["MemoryMin"]; v2 && !found {
		return errors.New("the systemd cgroup driver needs systemd 240 or later on cgroup v2: this one's slices lack the property MemoryMin")
	}
	if _, found := known["CPUQuotaPeriodUSec"]; period != defaultPeriod && !found {
		return errors.New("cpuCFSQuotaPeriod needs systemd 242 or later: this one's slices lack the property CPUQuotaPeriodUSec")
	}
	return nil
}

func property[T bool | uint64](name string, value T) systemd.Property {
	return systemd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// accounting returns the properties that give a slice its controllers.
func accounting(v2 bool) []systemd.Property {
	io := "BlockIOAccounting"
	if v2 {
		io = "IOAccounting"
	}
	return []systemd.Property{
		property("CPUAccounting", true), property("MemoryAccounting", true), property("TasksAccounting", true), property(io, true),
	}
}

// properties returns a resourceConfig as systemd unit properties. systemd has none for huge pages.
func properties(config resourceConfig, v2 bool) []systemd.Property {
	var all []systemd.Property
	add := func(name string, value int64) {
		switch value {
		case 0:
		case unprotected:
			all = append(all, property(name, uint64(0)))
		case unlimited:
			all = append(all, property(name, uint64(math.MaxUint64)))
		default:
			all = append(all, property(name, uint64(value)))
		}
	}
	if v2 {
		if config.shares != 0 {
			add("CPUWeight", weight(config.shares))
		}
		add("MemoryMax", config.memory)
		for _, s := range memoryQoSSettings(config) {
			add(s.property, s.value)
		}
	} else {
		add("CPUShares", config.shares)
		add("MemoryLimit", config.memory)
	}
	perSecond := config.quota
	if config.quota > 0 {
		perSecond = config.quota * microsPerSecond / config.period
	}
	add("CPUQuotaPerSecUSec", perSecond)
	if config.period != defaultPeriod.Microseconds() {
		add("CPUQuotaPeriodUSec", config.period)
	}
	add("TasksMax", config.pids)
	return all
}

// roundQuota rounds a quota up to a whole percent of a CPU. systemd keeps no more precision
// across a reload, and the runtime rounds containers' quotas the same way.
func roundQuota(config resourceConfig) resourceConfig {
	if config.quota > 0 {
		percent := (config.quota*100 + config.period - 1) / config.period
		config.quota = percent * config.period / 100
	}
	return config
}

// A systemdBus is the sliceClient over D-Bus. It connects on first use, and again after a disconnect.
type systemdBus struct {
	conn atomic.Pointer[systemd.Conn]
}

func (b *systemdBus) Start(unit string, properties []systemd.Property) error {
	return b.call(func(ctx context.Context, conn *systemd.Conn) error {
		// Without its default dependencies, a slice is not stopped at shutdown before its pod is.
		all := append([]systemd.Property{systemd.PropDescription("Kubernetes pods " + unit), property("DefaultDependencies", false)}, properties...)
		done := make(chan string, 1)
		_, err := conn.StartTransientUnitContext(ctx, unit, "replace", all, done)
		if isError(err, "org.freedesktop.systemd1.UnitExists") {
			if err = conn.SetUnitPropertiesContext(ctx, unit, true, properties...); err == nil {
				_, err = conn.StartUnitContext(ctx, unit, "replace", done)
			}
		}
		if err != nil {
			return err
		}
		return waitForJob(ctx, done)
	})
}

func (b *systemdBus) Set(unit string, properties []systemd.Property) error {
	return b.call(func(ctx context.Context, conn *systemd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, unit, true, properties...)
	})
}

func (b *systemdBus) Stop(unit string) error {
	return b.call(func(ctx context.Context, conn *systemd.Conn) error {
		done := make(chan string, 1)
		if _, err := conn.StopUnitContext(ctx, unit, "replace", done); isError(err, "org.freedesktop.systemd1.NoSuchUnit") {
			return nil
		} else if err != nil {
			return err
		}
		return waitForJob(ctx, done)
	})
}

func (b *systemdBus) RootProperties() (all map[string]any, err error) {
	err = b.call(func(ctx context.Context, conn *systemd.Conn) error {
		if all, err = conn.GetUnitTypePropertiesContext(ctx, "-.slice", "Slice"); err != nil {
			return fmt.Errorf("ask systemd about its root slice: %w", err)
		}
		return nil
	})
	return all, err
}

func (b *systemdBus) call(do func(context.Context, *systemd.Conn) error) error {
	conn, err := b.connect()
	if err != nil {
		return fmt.Errorf("connect to systemd, which the systemd cgroup driver needs: %w", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	return do(ctx, conn)
}

func (b *systemdBus) connect() (*systemd.Conn, error) {
	old := b.conn.Load()
	if old != nil && old.Connected() {
		return old, nil
	}
	// The context bounds the connection's life, so it may end only if the dial takes too long.
	ctx, cancel := context.WithCancel(context.Background())
	timeout := time.AfterFunc(systemdTimeout, cancel)
	defer timeout.Stop()
	conn, err := systemd.NewWithContext(ctx)
	if err != nil {
		return nil, err
	}
	if !b.conn.CompareAndSwap(old, conn) {
		conn.Close()
	} else if old != nil {
		old.Close()
	}
	return b.conn.Load(), nil
}

func waitForJob(ctx context.Context, done <-chan string) error {
	select {
	case result := <-done:
		if result != "done" {
			return fmt.Errorf("systemd's job ended as %q", result)
		}
		return nil
	case <-ctx.Done():
		return fmt.Errorf("wait for systemd's job: %w", ctx.Err())
	}
}

func isError(err error, name string) bool {
	reply, ok := errors.AsType[dbus.Error](err)
	return ok && reply.Name == name
}
