package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"keelson/test/harness/lab/sandbox"
)

// Limits make a node a small machine, which a test may exhaust without harm to the host. A zero is no limit.
type Limits struct {
	Memory int64
	// Disk and Inodes size one file system for the agent's folder, pods' logs and the runtime.
	Disk, Inodes int64
	PIDs         int64
	// CPUShare is the node's part of a busy host's processors, as a multiple of another node's.
	CPUShare int64
}

// The kernel holds the node to its limits through its cgroups. These scripts make /proc agree, since
// an agent reads the machine's capacity there.
const (
	showMemory = `
awk -v total="$1" '/^Mem(Total|Free|Available):/ { printf "%s %d kB\n", $1, total; next } 1' /proc/meminfo >/run/meminfo
mount --bind /run/meminfo /proc/meminfo`
	showPIDs = `
echo "$1" >/run/pid_max
echo "0.00 0.00 0.00 1/0000001 1" >/run/loadavg
mount --bind /run/pid_max /proc/sys/kernel/pid_max
mount --bind /run/loadavg /proc/loadavg`
	// It overwrites in place, so that no reader finds the file empty, and it needs no free PID to go on.
	countPIDs = `
exec 9<> <(:)
while read -r tasks <"$1"; do
	printf '0.00 0.00 0.00 1/%07d 1\n' "$tasks" 1<>/run/loadavg
	read -r -t 0.02 -u 9
done`
	// The configuration stays the file that Start writes. The loop device goes with the node's mounts.
	mountDisk = `
truncate -s "$1" /mnt/disk.img
mkfs.ext4 -q -m 0 -b 4096 -N "$2" /mnt/disk.img
mkdir -p /mnt/disk /var/log/pods "$4"
mount -o loop /mnt/disk.img /mnt/disk
mount --make-private /mnt/disk
cd /mnt/disk
mkdir kubelet pods runtime
touch kubelet/config.yaml
mount --bind "$3" kubelet/config.yaml
mount --rbind kubelet /var/lib/kubelet
mount --bind pods /var/log/pods
mount --bind runtime "$4"`
)

// Confine limits a node that has never run an agent.
func (n *Node) Confine(ctx context.Context, l Limits) error {
	script := func(text string, args ...string) error {
		_, err := n.Run(ctx, append([]string{"sh", "-ec", text, "sh"}, args...)...)
		return err
	}
	if l.Memory > 0 {
		if err := errors.Join(n.limit(l.Memory, "memory.limit_in_bytes", "memory.max"), script(showMemory, fmt.Sprint(l.Memory/1024))); err != nil {
			return err
		}
	}
	if l.CPUShare > 0 && n.limit(1024*l.CPUShare, "cpu.shares") != nil {
		if err := n.limit(100*l.CPUShare, "cpu.weight"); err != nil {
			return err
		}
	}
	if l.PIDs > 0 {
		if err := errors.Join(n.limit(l.PIDs, "pids.max"), script(showPIDs, fmt.Sprint(l.PIDs))); err != nil {
			return err
		}
		counter := "/sys/fs/cgroup/pids/pids.current"
		if _, err := os.Stat(n.Path(counter)); err != nil {
			counter = "/sys/fs/cgroup/pids.current"
		}
		if err := n.StartDaemon(ctx, "loadavg", "bash", "-c", countPIDs, "bash", counter); err != nil {
			return err
		}
	}
	if l.Disk == 0 {
		return nil
	}
	if err := n.StopRuntime(ctx); err != nil {
		return err
	}
	if err := script(mountDisk, fmt.Sprint(l.Disk), fmt.Sprint(l.Inodes), KubeletConfigFile, n.cluster.Runtime.store()); err != nil {
		return err
	}
	return n.StartRuntime(ctx)
}

// cgroupFile returns the first of the files that one of the node's own cgroups has.
func (n *Node) cgroupFile(names ...string) (string, error) {
	dirs, err := sandbox.Cgroups(n.home)
	for _, name := range names {
		for _, dir := range dirs {
			if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
				return filepath.Join(dir, name), nil
			}
		}
	}
	return "", errors.Join(fmt.Errorf("no cgroup of %s has %s", n.Name, strings.Join(names, " or ")), err)
}

func (n *Node) limit(value int64, names ...string) error {
	path, err := n.cgroupFile(names...)
	if err != nil {
		return err
	}
	return os.WriteFile(path, fmt.Append(nil, value), 0)
}

// WorkingSet returns the node's memory usage less its inactive page cache, as the kernel has them now.
func (n *Node) WorkingSet() (int64, error) {
	path, err := n.cgroupFile("memory.usage_in_bytes", "memory.current")
	if err != nil {
		return 0, err
	}
	text, noUsage := os.ReadFile(path)
	stat, noStat := os.ReadFile(filepath.Join(filepath.Dir(path), "memory.stat"))
	usage, badUsage := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	// On cgroup v1 the last such line is the total, with child cgroups.
	const key = "inactive_file "
	value, _, _ := strings.Cut(string(stat[min(strings.LastIndex(string(stat), key)+len(key), len(stat)):]), "\n")
	inactive, badStat := strconv.ParseInt(value, 10, 64)
	return usage - inactive, errors.Join(noUsage, noStat, badUsage, badStat)
}
