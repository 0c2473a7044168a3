package stats

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/agent/cgroup"
	"keelson/internal/kernelfile"
)

// writeFilesystems writes the sizes of the node's file systems, and adds their devices' traffic to the root's.
func (s *Stats) writeFilesystems(ctx context.Context, p *page, root *row, devices *devices) {
	ctx, cancel := context.WithTimeout(ctx, runtimePatience)
	defer cancel()
	all, _ := s.filesystems(ctx) // Those that could be read are still worth a series.
	var labels []string
	var sizes []*statsapi.FsStats
	for _, fs := range all {
		if fs.FsStats == nil || slices.Contains(sizes, fs.FsStats) {
			continue
		}
		device := fmt.Sprintf("%d:%d", unix.Major(fs.device), unix.Minor(fs.device))
		labels, sizes = append(labels, devices.label(device)), append(sizes, fs.FsStats)
		if !slices.ContainsFunc(root.Disks, func(d cgroup.DiskUsage) bool { return d.Device == device }) {
			root.Disks = append(root.Disks, devices.traffic(device))
		}
	}
	size := func(name, help string, figure func(*statsapi.FsStats) *uint64) {
		p.family(name, gauge, help)
		for i, fs := range sizes {
			p.sample(root.labels, labels[i], float64(*figure(fs)), root.Time)
		}
	}
	size("container_fs_usage_bytes", "Space in use on a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.UsedBytes })
	size("container_fs_limit_bytes", "The size of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.CapacityBytes })
	size("container_fs_inodes_total", "The inodes of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.Inodes })
	size("container_fs_inodes_free", "The free inodes of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.InodesFree })
}

// devices looks up block devices, by major:minor, for the length of one scrape.
type devices struct {
	reader *kernelfile.Reader
	dir    string
	labels map[string]string
}

func (d *devices) text(device, file string) []byte {
	if d.reader.Enter(d.dir) != nil {
		return nil
	}
	return d.reader.Text(device + "/" + file)
}

func (d *devices) label(device string) string {
	if d.labels[device] == "" {
		name := device
		if _, rest, found := bytes.Cut(d.text(device, "uevent"), []byte("DEVNAME=")); found {
			file, _, _ := bytes.Cut(rest, []byte{'\n'})
			name = "/dev/" + string(file)
		}
		d.labels[device] = labelSet("device", name)
	}
	return d.labels[device]
}

func (d *devices) traffic(device string) cgroup.DiskUsage {
	const sector = 512
	var stat [7]uint64
	kernelfile.Numbers(d.text(device, "stat"), stat[:])
	return cgroup.DiskUsage{Device: device, Reads: stat[0], ReadBytes: stat[2] * sector, Writes: stat[4], WriteBytes: stat[6] * sector}
}
