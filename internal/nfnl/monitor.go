package nfnl

import (
	"fmt"
	"syscall"

	"golang.org/x/sys/unix"
)

// A Monitor hears of the transactions that change one table, whoever makes them.
type Monitor struct {
	table Table
	conn  Conn
	// touched is set while the messages of a transaction that changed the table are being read.
	touched bool
}

// Monitor starts to listen. The caller closes the result.
func (t Table) Monitor() (*Monitor, error) {
	m := &Monitor{table: t}
	if err := m.conn.open(); err != nil {
		return nil, err
	}
	fd := int(m.conn.socket.Fd())
	// Only a limit. With a lower one, as in a user namespace, messages are lost sooner.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 4<<20)
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_NFTABLES - 1)}); err != nil {
		m.Close()
		return nil, fmt.Errorf("listen for changes to nftables table %s: %w", t.Name, err)
	}
	return m, nil
}

// Close stops listening.
func (m *Monitor) Close() { m.conn.Close() }

// Transactions returns how many have changed the table since the last call. After an error, some may have been missed.
func (m *Monitor) Transactions() (count int, err error) {
	err = m.conn.receive(8<<10, func(news syscall.NetlinkMessage) bool {
		if news.Header.Type == unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWGEN { // which ends a transaction
			if m.touched {
				count++
			}
			m.touched = false
		} else if len(news.Data) > 4 && news.Data[0] == m.table.Family && Attributes(news.Data[4:]).Find(tableAttribute).String() == m.table.Name {
			m.touched = true
		}
		return true
	})
	return count, err
}
