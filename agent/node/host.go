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

	"golang.org/x/sys/unix"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/utils/cpuset"

	"keelson/internal/wake"
)

// host is the kernel and the resolver, as far as this package asks them.
type host struct {
	files      fs.FS
	statfs     func(path string, stat *unix.Statfs_t) error
	interfaces func() ([]net.Addr, error)
	lookup     func(ctx context.Context, network, name string) ([]netip.Addr, error)
	// routed returns the address of the default route's interface, preferably of the hint's family.
	routed func(hint net.IP) (net.IP, error)
}

func realHost() host {
	return host{
		files: os.DirFS("/"), statfs: unix.Statfs,
		interfaces: net.InterfaceAddrs, lookup: net.DefaultResolver.LookupNetIP, routed: utilnet.ResolveBindAddress,
	}
}

// A machine is one reading of the hardware and the operating system.
type machine struct {
	machineID, systemUUID, bootID, kernel, osImage string

	cgroupV2                             bool
	cpus                                 cpuset.CPUSet
	memory, swap, storage, maxProcessIDs int64
	// hugePages maps a page size to the bytes in pages of that size.
	hugePages map[int64]int64
}

// measureHost takes the readings that no event announces. It has a goroutine of
// its own because a dead disk can hold statfs for ever.
func (n *Node) measureHost(ctx context.Context) {
	var lastFault string
	for {
		known := n.known()
		m, unreadable := n.host.readMachine(n.cfg.RootDir)
		if unreadable != nil {
			m = known.machine
		}
		ips, noAddress := n.host.findIPs(ctx, n.cfg, known.ips)
		if noAddress != nil {
			ips = known.ips
		}
		n.update(func(f *facts) { f.machine, f.ips = m, ips })

		fault := message(errors.Join(unreadable, noAddress))
		if fault != lastFault && fault != "" {
			slog.Warn("Part of the Node's status cannot be measured; retrying", "err", fault)
		}
		lastFault = fault
		if !wake.Sleep(ctx, n.cfg.NodeStatusUpdateFrequency.Duration, nil) {
			return
		}
	}
}

func (h host) readMachine(rootDir string) (machine, error) {
	m := machine{
		machineID:  h.first("etc/machine-id", "var/lib/dbus/machine-id"),
		systemUUID: h.first("sys/class/dmi/id/product_uuid", "proc/device-tree/system-id", "proc/device-tree/vm,uuid", "etc/machine-id"),
		bootID:     h.first("proc/sys/kernel/random/boot_id"),
		kernel:     h.first("proc/sys/kernel/osrelease"),
		osImage:    strings.Trim(after(h.first("etc/os-release", "usr/lib/os-release"), "PRETTY_NAME="), `"'`),
		cgroupV2:   h.first("sys/fs/cgroup/cgroup.controllers") != "",
		hugePages:  h.readHugePages(),
	}
	var err error
	if m.cpus, err = cpuset.Parse(h.first("sys/devices/system/cpu/online")); err != nil || m.cpus.IsEmpty() {
		return m, errors.New("cannot read the list of CPUs from /sys/devices/system/cpu/online")
	}
	meminfo := h.first("proc/meminfo")
	bytes := func(key string) int64 { return 1024 * leadingNumber(after(meminfo, key)) }
	if m.memory, m.swap = bytes("MemTotal:"), bytes("SwapTotal:"); m.memory == 0 {
		return m, errors.New("cannot read MemTotal from /proc/meminfo")
	}
	var disk unix.Statfs_t
	if err := h.statfs(rootDir, &disk); err != nil {
		return m, fmt.Errorf("measure the file system of %s: %w", rootDir, err)
	}
	m.storage = int64(disk.Blocks * uint64(disk.Frsize))

	m.maxProcessIDs = leadingNumber(h.first("proc/sys/kernel/pid_max"))
	if threads := leadingNumber(h.first("proc/sys/kernel/threads-max")); threads > 0 {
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
			pages[size] = size * leadingNumber(h.first(path.Join(dir, pool.Name(), "nr_hugepages")))
		}
	}
	return pages
}

// first returns the trimmed text of the first of the files that can be read.
func (h host) first(names ...string) string {
	for _, name := range names {
		if data, err := fs.ReadFile(h.files, name); err == nil {
			return strings.Trim(string(data), " \t\n\x00")
		}
	}
	return ""
}

// after returns the rest of the line that starts with prefix.
func after(text, prefix string) string {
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
