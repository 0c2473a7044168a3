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

// writeFilesystems writes the sizes of the node's file systems, and adds their devices' I/O to the root's row.
func (s *Stats) writeFilesystems(ctx context.Context, out *textWriter, root *row, devices *blockDevices) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	all, _ := s.filesystems(ctx) // Report those that could be read.
	var labels []string
	var sizes []*statsapi.FsStats
	var counters []deviceStat
	for _, fs := range all {
		if fs.FsStats == nil || slices.Contains(sizes, fs.FsStats) {
			continue
		}
		device := fmt.Sprintf("%d:%d", unix.Major(fs.device), unix.Minor(fs.device))
		labels, sizes = append(labels, devices.label(device)), append(sizes, fs.FsStats)
		stat := devices.stat(device)
		counters = append(counters, stat)
		if !slices.ContainsFunc(root.Disks, func(d cgroup.DiskUsage) bool { return d.Device == device }) {
			root.Disks = append(root.Disks, stat.usage(device))
		}
	}
	size := func(name, help string, field func(*statsapi.FsStats) *uint64) {
		out.family(name, gauge, help)
		for i, fs := range sizes {
			out.series(root.labels, labels[i], float64(*field(fs)), root.Time)
		}
	}
	size("container_fs_usage_bytes", "Space in use on a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.UsedBytes })
	size("container_fs_limit_bytes", "The size of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.CapacityBytes })
	size("container_fs_inodes_total", "The inodes of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.Inodes })
	size("container_fs_inodes_free", "The free inodes of a file system.", func(fs *statsapi.FsStats) *uint64 { return fs.InodesFree })
	const milli = 1000
	for _, series := range []struct {
		name, kind, help string
		column           int
		divisor          float64
	}{
		{"reads_merged_total", counter, "Reads that were merged.", 1, 1},
		{"sector_reads_total", counter, "Sectors read.", 2, 1},
		{"read_seconds_total", counter, "Time spent reading.", 3, milli},
		{"writes_merged_total", counter, "Writes that were merged.", 5, 1},
		{"sector_writes_total", counter, "Sectors written.", 6, 1},
		{"write_seconds_total", counter, "Time spent writing.", 7, milli},
		{"io_current", gauge, "Requests in progress.", 8, 1},
		{"io_time_seconds_total", counter, "Time in which the device was busy.", 9, milli},
		{"io_time_weighted_seconds_total", counter, "That time, weighted by the requests in progress.", 10, milli},
	} {
		out.family("container_fs_"+series.name, series.kind, series.help)
		for i, stat := range counters {
			out.series(root.labels, labels[i], float64(stat[series.column])/series.divisor, root.Time)
		}
	}
}

// blockDevices looks up block devices by major:minor, and caches their labels for one scrape.
type blockDevices struct {
	reader *kernelfile.Reader // has entered /sys/dev/block
	labels map[string]string
}

func (d *blockDevices) label(device string) string {
	if d.labels[device] == "" {
		name := device
		if _, rest, found := bytes.Cut(d.reader.Text(device+"/uevent"), []byte("DEVNAME=")); found {
			file, _, _ := bytes.Cut(rest, []byte{'\n'})
			name = "/dev/" + string(file)
		}
		d.labels[device] = labelSet("device", name)
	}
	return d.labels[device]
}

// A deviceStat has the columns of a block device's stat file.
type deviceStat [11]uint64

func (d *blockDevices) stat(device string) (stat deviceStat) {
	kernelfile.Numbers(d.reader.Text(device+"/stat"), stat[:])
	return stat
}

func (stat deviceStat) usage(device string) cgroup.DiskUsage {
	const sector = 512
	return cgroup.DiskUsage{Device: device, Reads: stat[0], ReadBytes: stat[2] * sector, Writes: stat[4], WriteBytes: stat[6] * sector}
}
