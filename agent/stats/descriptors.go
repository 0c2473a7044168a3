package stats

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"keelson/internal/kernelfile"
)

// Counting open files takes a system call for each, and a pod chooses how many it has.
const (
	// descriptorsMaxAge is how long a count is reused. It stays valid beyond that while the container is idle.
	descriptorsMaxAge = time.Minute
	// descriptorsBudget is the time after which a scrape starts no further count. The next scrape goes on from there.
	descriptorsBudget = 200 * time.Millisecond
	// maxDescriptors is where one container's count stops. Each process counts toward it too.
	maxDescriptors = 1 << 17
)

// descriptors are the open files of a container's processes.
type descriptors struct {
	at           time.Time
	cpu          time.Duration
	all, sockets uint64
	// softLimit is the first process's limit on open files.
	softLimit uint64
}

// writeDescriptors writes the series of the rows that are containers with a cgroup.
func (s *Stats) writeDescriptors(out *textWriter, n *nodeCgroups, rows []row) {
	deadline := time.Now().Add(descriptorsBudget)
	rows = filterRows(rows, func(r *row) bool { return r.container != nil && r.PID != 0 })
	for _, r := range dueForCount(rows) {
		if time.Now().Before(deadline) {
			r.container.descriptors.Store(s.countDescriptors(n.MemoryDir(r.container.path), r.sample))
		}
	}
	rows = filterRows(rows, func(r *row) bool { return r.container.descriptors.Load() != nil })
	last := func(r *row) *descriptors { return r.container.descriptors.Load() }
	out.each(rows, "container_file_descriptors", gauge, "Open file descriptors.", func(r *row) float64 { return float64(last(r).all) })
	out.each(rows, "container_sockets", gauge, "Open sockets.", func(r *row) float64 { return float64(last(r).sockets) })
	out.family("container_ulimits_soft", gauge, "A soft limit of the container's first process.")
	for i, r := range rows {
		out.series(r.labels, `ulimit="max_open_files"`, float64(last(&rows[i]).softLimit), r.Time)
	}
}

// dueForCount puts the oldest counts first, so that containers that use up every scrape's budget cannot starve the others.
func dueForCount(rows []row) []row {
	countedAt := map[*cgroupInfo]time.Time{}
	due := filterRows(rows, func(r *row) bool {
		last := r.container.descriptors.Load()
		if last == nil {
			return true
		}
		countedAt[r.container] = last.at
		return last.cpu != r.CPU && time.Since(last.at) >= descriptorsMaxAge
	})
	slices.SortStableFunc(due, func(a, b row) int { return countedAt[a.container].Compare(countedAt[b.container]) })
	return due
}

func (s *Stats) countDescriptors(cgroupDir string, usage *sample) *descriptors {
	d, left := &descriptors{at: time.Now(), cpu: usage.CPU}, maxDescriptors
	eachProcess(cgroupDir, func(pid string) {
		if left--; left > 0 {
			d.add(filepath.Join(s.proc, pid, "fd"), &left)
		}
	})
	limits, _ := os.ReadFile(filepath.Join(s.proc, strconv.FormatUint(usage.PID, 10), "limits")) // The process may have ended.
	_, limit, _ := bytes.Cut(limits, []byte("Max open files"))
	d.softLimit = kernelfile.Number(limit)
	return d
}

// add counts the links in one process's folder of descriptors. It follows none.
func (d *descriptors) add(folder string, left *int) {
	dir, err := os.Open(folder)
	if err != nil {
		return
	}
	defer func() { _ = dir.Close() }()
	const socket = "socket:"
	var target [len(socket)]byte
	for fd := int(dir.Fd()); err == nil && *left > 0; {
		var names []string
		names, err = dir.Readdirnames(256)
		*left -= len(names)
		d.all += uint64(len(names))
		for _, name := range names {
			if n, err := unix.Readlinkat(fd, name, target[:]); err == nil && string(target[:n]) == socket {
				d.sockets++
			}
		}
	}
}

// eachProcess calls do with the ID of each process in a container's cgroup.
func eachProcess(cgroupDir string, do func(pid string)) {
	// Under systemd, crun puts the processes one level down.
	for _, list := range []string{"cgroup.procs", "container/cgroup.procs"} {
		eachLine(filepath.Join(cgroupDir, list), do)
	}
}
