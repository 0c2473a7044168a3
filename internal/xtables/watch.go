package xtables

import (
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
)

// layoutTrust is how long an unchanged legacy layout stands for unchanged rules.
// A firewall that reloads a saved table can bring back old backends in the same layout.
const layoutTrust = time.Minute

// A Watch spares its owner from reading tables that nobody else has changed.
// The zero value has verified nothing yet.
type Watch struct {
	verified stamp
	at       time.Time
}

// A stamp changes when rules do, and costs a system call or two.
type stamp struct {
	generation uint32 // of the whole nftables rule set; never zero
	layout     string // of the legacy tables
}

// Verify calls verify, unless the tables are as they were when it last passed.
func (w *Watch) Verify(tools []*Tool, tables []string, verify func() error) error {
	var now stamp
	for _, tool := range tools {
		if err := tool.stamp(&now, tables); err != nil {
			return fmt.Errorf("ask the kernel whether %s rules changed: %w", tool.program, err)
		}
	}
	return w.verifyAt(now, verify)
}

func (w *Watch) verifyAt(now stamp, verify func() error) error {
	if now == w.verified && (now.layout == "" || time.Since(w.at) < layoutTrust) {
		return nil
	}
	if err := verify(); err != nil {
		return err
	}
	w.verified, w.at = now, time.Now()
	return nil
}

// Applied tells of a script of the owner's, which needs no verifying. Only
// nftables counts transactions, so the legacy variant verifies all the same.
func (w *Watch) Applied(script *Script) {
	if w.verified.generation != 0 {
		w.verified.generation += script.commits
	} else if script.commits > 0 {
		w.verified = stamp{}
	}
}

func (t *Tool) stamp(s *stamp, tables []string) (err error) {
	if t.nft {
		if s.generation == 0 { // the families share it
			s.generation, err = generation()
		}
		return err
	}
	for _, table := range tables {
		layout, err := legacyLayout(t.Family, table)
		if err != nil {
			return err
		}
		s.layout += layout
	}
	return nil
}

func generation() (uint32, error) {
	var conn nfnl.Conn
	defer conn.Close()
	return conn.Generation()
}

// legacyLayout returns a table's struct ipt_getinfo: the offsets of its hooks,
// its number of rules and its size.
func legacyLayout(family ipfamily.Family, table string) (string, error) {
	const getInfo = 64 // IPT_SO_GET_INFO and IP6T_SO_GET_INFO
	domain, level := unix.AF_INET, unix.SOL_IP
	if family == ipfamily.IPv6 {
		domain, level = unix.AF_INET6, unix.SOL_IPV6
	}
	fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	var info [84]byte
	copy(info[:], table)
	size := uint32(len(info))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), getInfo,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return "", errno
	}
	return string(info[:]), nil
}
