package stats

import (
	"bufio"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"keelson/volumes"
)

// maxTracked limits the files and the mounts that one search stores. Beyond it, a file counts once for each descriptor.
const maxTracked = 1 << 14

// A deletedSearch finds the deleted files that a pod's processes still have open or mapped. They
// use disk space, but a directory walk does not find them.
type deletedSearch struct {
	// volumes maps the end of each local volume's path to its key. mountinfo may show only that end.
	volumes map[string]diskKey
	// mounts maps a mount ID to its layer or volume, or to the zero key for any other mount.
	mounts map[uint64]diskKey
	seen   map[[2]uint64]bool
	found  map[diskKey]*statsapi.FsStats
}

// findDeleted returns a pod's deleted files, by the layer or volume that they were in.
// Those elsewhere, such as on a claimed volume or in memory, are not ephemeral storage.
func (s *Stats) findDeleted(n *nodeCgroups, pod *podCgroups, all []volumes.Usage) map[diskKey]*statsapi.FsStats {
	uid := pod.pod.UID
	search := deletedSearch{map[string]diskKey{}, map[uint64]diskKey{}, map[[2]uint64]bool{}, map[diskKey]*statsapi.FsStats{}}
	for _, v := range all {
		if at := strings.LastIndex(v.Dir, "/"+string(uid)+"/"); v.Ephemeral && at >= 0 {
			search.volumes[v.Dir[at:]+"/"] = volumeKey(uid, v)
		}
	}
	for _, c := range pod.containers {
		if c.path == "" {
			continue
		}
		eachProcess(n.MemoryDir(c.path), func(pid string) {
			search.scanProcess(filepath.Join(s.proc, pid), diskKey{uid, layer, c.id})
		})
	}
	return search.found
}

// scanProcess counts one process's deleted files. It ignores errors, since processes and descriptors come and go.
func (d *deletedSearch) scanProcess(proc string, layer diskKey) {
	for _, subdir := range []string{"fd", "map_files"} {
		dir, err := os.Open(filepath.Join(proc, subdir))
		if err != nil {
			continue
		}
		for err == nil {
			var names []string
			names, err = dir.Readdirnames(256)
			for _, name := range names {
				var file unix.Statx_t
				// Without DONT_SYNC, a file on an unresponsive network file system would block this call.
				const fields = unix.STATX_NLINK | unix.STATX_BLOCKS | unix.STATX_INO | unix.STATX_MNT_ID
				if unix.Statx(int(dir.Fd()), name, unix.AT_STATX_DONT_SYNC, fields, &file) == nil && file.Nlink == 0 && file.Blocks > 0 {
					d.count(&file, proc, layer)
				}
			}
		}
		_ = dir.Close()
	}
}

func (d *deletedSearch) count(file *unix.Statx_t, proc string, layer diskKey) {
	owner, known := d.mounts[file.Mnt_id]
	if !known {
		if owner = d.mountKey(file.Mnt_id, proc, layer); len(d.mounts) < maxTracked {
			d.mounts[file.Mnt_id] = owner
		}
	}
	id := [2]uint64{unix.Mkdev(file.Dev_major, file.Dev_minor), file.Ino}
	if owner == (diskKey{}) || d.seen[id] {
		return
	}
	if len(d.seen) < maxTracked {
		d.seen[id] = true
	}
	d.found[owner] = addUsage(d.found[owner], &statsapi.FsStats{UsedBytes: new(file.Blocks * 512), InodesUsed: new(uint64(1))})
}

// mountKey returns the key of the layer or the volume behind one of a process's mounts.
func (d *deletedSearch) mountKey(mountID uint64, proc string, layer diskKey) (owner diskKey) {
	prefix := strconv.FormatUint(mountID, 10) + " "
	eachLine(filepath.Join(proc, "mountinfo"), func(line string) {
		if !strings.HasPrefix(line, prefix) {
			return
		}
		// The fourth field is the root of the mount, the fifth is the mount point, and the type follows a dash.
		fields := strings.Fields(line)
		if dash := slices.Index(fields, "-"); dash < 5 {
			return
		} else if fields[4] == "/" && slices.Index(fields[dash:], "overlay") == 1 {
			owner = layer
		}
		for end, volume := range d.volumes {
			if strings.Contains(fields[3]+"/", end) {
				owner = volume
			}
		}
	})
	return owner
}

// eachLine streams a kernel file that a pod can make very long. A missing file has no lines.
func eachLine(path string, do func(string)) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer func() { _ = file.Close() }()
	for lines := bufio.NewScanner(file); lines.Scan(); {
		do(lines.Text())
	}
}
