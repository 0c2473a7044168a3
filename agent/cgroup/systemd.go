package cgroup

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

const (
	systemdTimeout = 30 * time.Second
	second         = 1_000_000 // microseconds
)

// A slicer keeps systemd's slices.
type slicer interface {
	// Start makes a slice active with these properties, whether or not it exists.
	Start(unit string, properties []systemd.Property) error
	// Set changes the properties of a slice until it stops.
	Set(unit string, properties []systemd.Property) error
	// Stop ends a slice, if it exists.
	Stop(unit string) error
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

// properties spells limits as systemd does. It has none for huge pages.
func properties(l limits, v2 bool) []systemd.Property {
	var all []systemd.Property
	add := func(name string, value int64) {
		switch value {
		case 0:
		case unlimited:
			all = append(all, property(name, uint64(math.MaxUint64)))
		default:
			all = append(all, property(name, uint64(value)))
		}
	}
	if v2 {
		if l.shares != 0 {
			add("CPUWeight", weight(l.shares))
		}
		add("MemoryMax", l.memory)
	} else {
		add("CPUShares", l.shares)
		add("MemoryLimit", l.memory)
	}
	perSecond := l.quota
	if l.quota > 0 {
		perSecond = l.quota * second / l.period
	}
	add("CPUQuotaPerSecUSec", perSecond)
	if l.period != defaultPeriod.Microseconds() { // systemd before 242 lacks the property
		add("CPUQuotaPeriodUSec", l.period)
	}
	add("TasksMax", l.pids)
	return all
}

// wholePercent rounds a quota up to a whole percent of a CPU. That is all that
// systemd remembers over a reload, and the runtime rounds containers' quotas so too.
func wholePercent(l limits) limits {
	if l.quota > 0 {
		percent := (l.quota*100 + l.period - 1) / l.period
		l.quota = percent * l.period / 100
	}
	return l
}

// A bus reaches systemd over D-Bus. It connects on first use, and again after systemd hangs up.
type bus struct {
	conn atomic.Pointer[systemd.Conn]
}

func (b *bus) Start(unit string, properties []systemd.Property) error {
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
		return await(ctx, done)
	})
}

func (b *bus) Set(unit string, properties []systemd.Property) error {
	return b.call(func(ctx context.Context, conn *systemd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, unit, true, properties...)
	})
}

func (b *bus) Stop(unit string) error {
	return b.call(func(ctx context.Context, conn *systemd.Conn) error {
		done := make(chan string, 1)
		if _, err := conn.StopUnitContext(ctx, unit, "replace", done); isError(err, "org.freedesktop.systemd1.NoSuchUnit") {
			return nil
		} else if err != nil {
			return err
		}
		return await(ctx, done)
	})
}

func (b *bus) call(do func(context.Context, *systemd.Conn) error) error {
	conn, err := b.connect()
	if err != nil {
		return fmt.Errorf("connect to systemd, which the systemd cgroup driver needs: %w", err)
	}
	ctx, cancel := context.WithTimeout(context.Background(), systemdTimeout)
	defer cancel()
	return do(ctx, conn)
}

func (b *bus) connect() (*systemd.Conn, error) {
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

func await(ctx context.Context, done <-chan string) error {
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
	var reply dbus.Error
	return errors.As(err, &reply) && reply.Name == name
}
