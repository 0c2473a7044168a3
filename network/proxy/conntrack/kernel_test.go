package conntrack_test

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"keelson/internal/ipfamily"
	"keelson/network/proxy/conntrack"
	"keelson/network/proxy/dataplanetest"
)

func TestOnlyStaleFlowsGo(t *testing.T) {
	if dataplanetest.InNode(t) {
		conntrack.CleanTableOf(t, ipfamily.IPv4, 10_000)
		conntrack.CleanTableOf(t, ipfamily.IPv6, 1000)
	}
}

func TestHalfAMillionFlowsTakeNoMoreMemory(t *testing.T) {
	boot, err := os.ReadFile("/proc/cmdline")
	if err != nil || !slices.Contains(strings.Fields(string(boot)), "systemd.unit=tests.service") {
		t.Skip("raises the whole machine's nf_conntrack_max, so it runs only under make test-vm")
	}
	if err := errors.Join(exec.Command("modprobe", "nf_conntrack_netlink").Run(), conntrack.Settings{Max: 1 << 20}.Apply("/")); err != nil {
		t.Fatal(err)
	}
	if dataplanetest.InNode(t) {
		conntrack.CleanTableOf(t, ipfamily.IPv4, 500_000)
	}
}
