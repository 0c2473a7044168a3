package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/utils/cpuset"
)

// host holds the calls to the kernel and the resolver, so that tests can replace them.
type host struct {
	files      fs.FS
	statfs     func(path string, stat *unix.Statfs_t) error
	interfaces func() ([]net.Addr, error)
	lookup     func(ctx context.Context, network, name string) ([]netip.Addr, error)
	// defaultRouteIP returns the address of the default route's interface, preferably of the hint's family.
	defaultRouteIP func(hint net.IP) (net.IP, error)
}

func realHost() host {
	return host{
		files: os.DirFS("/"), statfs: unix.Statfs,
		interfaces: net.InterfaceAddrs, lookup: net.DefaultResolver.LookupNetIP, defaultRouteIP: utilnet.ResolveBindAddress,
	}
}

// A machineInfo is one reading of the hardware and the operating system.
type machineInfo struct {
	machineID, systemUUID, bootID, kernel, osImage string

	cgroupV2, inUserNamespace            bool
	cpus                                 cpuset.CPUSet
	memory, swap, storage, maxProcessIDs int64
	// hugePages maps a page size to the bytes in pages of that size.
	hugePages map[int64]int64
}

// pollHost rereads the machine info and the addresses at each nodeStatusUpdateFrequency. It has its own goroutine
// because statfs can block forever on a dead disk.
func (n *Node) pollHost(ctx context.Context) {
	var lastFailure string
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		last := n.snapshot()
		m, machineErr := n.host.readMachine(n.cfg.RootDir)
		if machineErr != nil {
			m = last.machine
		}
		ips, addressErr := n.host.findIPs(ctx, n.cfg, last.ips)
		if addressErr != nil {
			ips = last.ips
		}
		n.update(func(local *localState) { local.machine, local.ips = m, ips })

		failure := errorText(errors.Join(machineErr, addressErr))
		if failure != lastFailure && failure != "" {
			slog.Warn("Part of the Node's status cannot be measured; retrying", "err", failure)
		}
		lastFailure = failure
	}, n.cfg.NodeStatusUpdateFrequency.Duration)
}

func (h host) readMachine(rootDir string) (machineInfo, error) {
	m := machineInfo{
		machineID:  h.readFirst("etc/machine-id", "var/lib/dbus/machine-id"),
		systemUUID: h.readFirst("sys/class/dmi/id/product_uuid", "proc/device-tree/system-id", "proc/device-tree/vm,uuid", "etc/machine-id"),
		bootID:     h.readFirst("proc/sys/kernel/random/boot_id"),
		kernel:     h.readFirst("proc/sys/kernel/osrelease"),
		osImage:    strings.Trim(lineValue(h.readFirst("etc/os-release", "usr/lib/os-release"), "PRETTY_NAME="), `"'`),
		cgroupV2:   h.readFirst("sys/fs/cgroup/cgroup.controllers") != "",
		hugePages:  h.readHugePages(),

		inUserNamespace: userns.RunningInUserNS(),
	}
	var err error
	if m.cpus, err = cpuset.Parse(h.readFirst("sys/devices/system/cpu/online")); err != nil || m.cpus.IsEmpty() {
		return m, errors.New("cannot read the list of CPUs from /sys/devices/system/cpu/online")
	}
	meminfo := h.readFirst("proc/meminfo")
	bytes := func(key string) int64 { return 1024 * leadingNumber(lineValue(meminfo, key)) }
	if m.memory, m.swap = bytes("MemTotal:"), bytes("SwapTotal:"); m.memory == 0 {
		return m, errors.New("cannot read MemTotal from /proc/meminfo")
	}
	var disk unix.Statfs_t
	if err := h.statfs(rootDir, &disk); err != nil {
		return m, fmt.Errorf("measure the file system of %s: %w", rootDir, err)
	}
	m.storage = int64(disk.Blocks * uint64(disk.Frsize))

	m.maxProcessIDs = leadingNumber(h.readFirst("proc/sys/kernel/pid_max"))
	if threads := leadingNumber(h.readFirst("proc/sys/kernel/threads-max")); threads > 0 {
		m.maxProcessIDs = min(m.maxProcessIDs, threads)
	}
	return m, nil
}

func (h host) readHugePages() map[int64]int64 {
	const dir = "sys/kernel/mm/hugepages"
	// A kernel without huge pages has no such folder.
	pools, _ := fs.ReadDir(h.files, dir)
	pages := map[int64]int64{}
	for _, pool := range pools {
		if size := 1024 * leadingNumber(strings.TrimPrefix(pool.Name(), "hugepages-")); size > 0 {
			pages[size] = size * leadingNumber(h.readFirst(path.Join(dir, pool.Name(), "nr_hugepages")))
		}
	}
	return pages
}

// readFirst returns the trimmed contents of the first file that can be read.
func (h host) readFirst(names ...string) string {
	for _, name := range names {
		if data, err := fs.ReadFile(h.files, name); err == nil {
			return strings.Trim(string(data), " \t\n\x00")
		}
	}
	return ""
}

// lineValue returns the rest of the first line that starts with prefix.
func lineValue(text, prefix string) string {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			return strings.TrimSpace(rest)
		}
	}
	return ""
}

// leadingNumber returns the number that text starts with, or zero.
func leadingNumber(text string) int64 {
	rest := strings.TrimLeft(text, "0123456789")
	number, _ := strconv.ParseInt(text[:len(text)-len(rest)], 10, 64)
	return number
}
