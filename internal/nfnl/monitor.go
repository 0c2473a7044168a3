package nfnl

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// A Monitor counts the transactions that change one table, whichever process makes them.
type Monitor struct {
	table Table
	conn  Conn
	// changed is set while the messages of a transaction that changed the table are being read.
	changed bool
	// waitable is a copy of the socket that Go's poller knows, or nil.
	waitable *os.File
}

// Monitor starts to listen. The caller closes the result.
func (t Table) Monitor() (*Monitor, error) {
	m := &Monitor{table: t}
	if err := m.conn.open(); err != nil {
		return nil, err
	}
	fd := int(m.conn.socket.Fd())
	// The size is only a limit. If it cannot be raised, as in a user namespace, events are lost sooner.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}); err != nil {
		m.Close()
		return nil, fmt.Errorf("listen for changes to nftables table %s: %w", t.Name, err)
	}
	return m, nil
}

// Close stops listening.
func (m *Monitor) Close() {
	if m.waitable != nil {
		_ = m.waitable.Close()
	}
	m.conn.Close()
}

// Notify has a goroutine call back after each transaction on any table, until the Monitor is closed.
func (m *Monitor) Notify(transaction func()) error {
	fd, err := unix.FcntlInt(m.conn.socket.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	m.waitable = os.NewFile(uintptr(fd), "netlink")
	raw, err := m.waitable.SyscallConn()
	if err != nil {
		return err
	}
	// Read calls the function once, and again whenever more has arrived. It returns when the file is closed.
	go func() { _ = raw.Read(func(uintptr) bool { transaction(); return false }) }()
	return nil
}

// Transactions returns how many have changed the table since the last call. After an error, some may have been missed.
func (m *Monitor) Transactions() (count int, err error) {
	err = m.conn.receive(8<<10, func(event reply) bool {
		if event.kind == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWGEN { // which ends a transaction
			if m.changed {
				count++
			}
			m.changed = false
		} else if event.family == m.table.Family && event.attributes.Find(tableAttribute).String() == m.table.Name {
			m.changed = true
		}
		return true
	})
	return count, err
}
