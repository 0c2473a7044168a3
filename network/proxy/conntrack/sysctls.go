package conntrack

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const sysctl = "proc/sys/net/netfilter/nf_conntrack_"

// Settings are the table's size and timeouts. A zero leaves the kernel's value.
type Settings struct {
	// Max is a lower bound for nf_conntrack_max.
	Max                          int
	TCPEstablished, TCPCloseWait time.Duration
	UDP, UDPStream               time.Duration
	TCPBeLiberal                 bool
}

// Apply writes the settings that differ from the kernel's, under root: "/" on a
// node. The table is never made smaller than its administrator has made it.
func (s Settings) Apply(root string) error {
	liberal := 0
	if s.TCPBeLiberal {
		liberal = 1
	}
	var failures []error
	for _, setting := range []struct {
		path    string
		value   int
		atLeast bool
	}{
		{sysctl + "max", s.Max, true},
		{"sys/module/nf_conntrack/parameters/hashsize", s.Max / 4, true},
		{sysctl + "tcp_timeout_established", int(s.TCPEstablished / time.Second), false},
		{sysctl + "tcp_timeout_close_wait", int(s.TCPCloseWait / time.Second), false},
		{sysctl + "udp_timeout", int(s.UDP / time.Second), false},
		{sysctl + "udp_timeout_stream", int(s.UDPStream / time.Second), false},
		{sysctl + "tcp_be_liberal", liberal, false},
	} {
		if setting.value > 0 {
			failures = append(failures, set(filepath.Join(root, setting.path), setting.value, setting.atLeast))
		}
	}
	return errors.Join(failures...)
}

func set(path string, value int, atLeast bool) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if now, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && (now == value || atLeast && now > value) {
		return nil
	}
	if err := os.WriteFile(path, []byte(strconv.Itoa(value)), 0); err != nil {
		return fmt.Errorf("set to %d: %w", value, err)
	}
	return nil
}

// IsLiberal reports whether nf_conntrack_tcp_be_liberal is on, under root.
func IsLiberal(root string) bool {
	text, err := os.ReadFile(filepath.Join(root, sysctl+"tcp_be_liberal"))
	return err == nil && strings.TrimSpace(string(text)) != "0"
}
