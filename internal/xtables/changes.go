package xtables

import (
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
)

// layoutTTL is how long an unchanged legacy layout is taken to mean unchanged rules. It is
// limited because a firewall that reloads a saved table can restore old backends in the same layout.
const layoutTTL = time.Minute

// A ChangeDetector lets its owner skip reading tables that nobody else has changed.
// The zero value has verified nothing yet.
type ChangeDetector struct {
	verified fingerprint
	at       time.Time
}

// A fingerprint changes when the rules do. Reading one costs a system call or two.
type fingerprint struct {
	generation uint32 // of the whole nftables rule set; never zero
	layout     string // of the legacy tables
}

// Verify calls verify, unless the tables are unchanged since it last succeeded.
func (d *ChangeDetector) Verify(tools []*Tool, tables []string, verify func() error) error {
	var now fingerprint
	for _, tool := range tools {
		var err error
		if !tool.nft {
			now.layout, err = appendLayouts(now.layout, tool.Family, tables)
		} else if now.generation == 0 { // the families share it
			now.generation, err = nfnl.Generation()
		}
		if err != nil {
			return fmt.Errorf("ask the kernel whether %s rules changed: %w", tool.program, err)
		}
	}
	return d.verifyAt(now, verify)
}

func (d *ChangeDetector) verifyAt(now fingerprint, verify func() error) error {
	if now == d.verified && (now.layout == "" || time.Since(d.at) < layoutTTL) {
		return nil
	}
	if err := verify(); err != nil {
		return err
	}
	d.verified, d.at = now, time.Now()
	return nil
}

// Applied records a script that the owner applied, so that it does not count as a change.
// Only nftables counts transactions, so with the legacy variant the next Verify runs anyway.
func (d *ChangeDetector) Applied(script *Script) {
	if d.verified.generation != 0 {
		d.verified.generation += script.commits
	} else if script.commits > 0 {
		d.verified = fingerprint{}
	}
}

// appendLayouts appends each legacy table's struct ipt_getinfo: the offsets of its hooks,
// its number of rules and its size.
func appendLayouts(layout string, family ipfamily.Family, tables []string) (string, error) {
	const getInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	level := unix.SOL_IP
	if family == ipfamily.IPv6 {
		level = unix.SOL_IPV6
	}
	fd, err := unix.Socket(int(family.AF()), unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	for _, table := range tables {
		var info [84]byte
		copy(info[:], table)
		size := uint32(len(info))
		if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), getInfo,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
			return "", errno
		}
		layout += string(info[:])
	}
	return layout, nil
}
