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

// remembered bounds the files and mounts that one search keeps in mind. Beyond it, a file
// counts once for each descriptor.
const remembered = 1 << 14

// A deletedSearch finds the files that a pod's processes have open or mapped, and that
// no longer have a name. They take up disk, and no walk shows them.
type deletedSearch struct {
	// volumes has each local volume by the end of its path, which is all that a mount table is sure to show.
	volumes map[string]key
	// mounts has the layer or volume behind each mount ID, or the zero key for any other mount.
	mounts map[uint64]key
	seen   map[[2]uint64]bool
	found  map[key]*statsapi.FsStats
}

// findDeleted returns a pod's deleted files, by the layer or volume that they were in.
// Those elsewhere, such as on a claimed volume or in memory, are not ephemeral storage.
func (s *Stats) findDeleted(m *machine, pod *podPlaces, all []volumes.Usage) map[key]*statsapi.FsStats {
	uid := pod.pod.UID
	search := deletedSearch{map[string]key{}, map[uint64]key{}, map[[2]uint64]bool{}, map[key]*statsapi.FsStats{}}
	for _, v := range all {
		if at := strings.LastIndex(v.Dir, "/"+string(uid)+"/"); v.Ephemeral && at >= 0 {
			search.volumes[v.Dir[at:]+"/"] = volumeKey(uid, v)
		}
	}
	for _, c := range pod.containers {
		if c.path == "" {
			continue
		}
		// Under systemd, crun puts the processes one level down.
		for _, list := range []string{"cgroup.procs", "container/cgroup.procs"} {
			eachLine(filepath.Join(m.MemoryDir(c.path), list), func(pid string) {
				search.process(filepath.Join(s.proc, pid), key{uid, layer, c.id})
			})
		}
	}
	return search.found
}

// process ignores errors, since processes and their descriptors come and go.
func (d *deletedSearch) process(proc string, layer key) {
	for _, links := range []string{"fd", "map_files"} {
		dir, err := os.Open(filepath.Join(proc, links))
		if err != nil {
			continue
		}
		for err == nil {
			var names []string
			names, err = dir.Readdirnames(256)
			for _, name := range names {
				var file unix.Statx_t
				// Without DONT_SYNC, a file on a dead server would hold this call.
				const fields = unix.STATX_NLINK | unix.STATX_BLOCKS | unix.STATX_INO | unix.STATX_MNT_ID
				if unix.Statx(int(dir.Fd()), name, unix.AT_STATX_DONT_SYNC, fields, &file) == nil && file.Nlink == 0 && file.Blocks > 0 {
					d.count(&file, proc, layer)
				}
			}
		}
		_ = dir.Close()
	}
}

func (d *deletedSearch) count(file *unix.Statx_t, proc string, layer key) {
	home, known := d.mounts[file.Mnt_id]
	if !known {
		if home = d.behind(file.Mnt_id, proc, layer); len(d.mounts) < remembered {
			d.mounts[file.Mnt_id] = home
		}
	}
	id := [2]uint64{unix.Mkdev(file.Dev_major, file.Dev_minor), file.Ino}
	if home == (key{}) || d.seen[id] {
		return
	}
	if len(d.seen) < remembered {
		d.seen[id] = true
	}
	d.found[home] = plus(d.found[home], &statsapi.FsStats{UsedBytes: new(file.Blocks * 512), InodesUsed: new(uint64(1))})
}

// behind returns the layer or the volume that one of a process's mounts shows.
func (d *deletedSearch) behind(mountID uint64, proc string, layer key) (home key) {
	prefix := strconv.FormatUint(mountID, 10) + " "
	eachLine(filepath.Join(proc, "mountinfo"), func(line string) {
		if !strings.HasPrefix(line, prefix) {
			return
		}
		// The fourth field is the folder that is mounted and the fifth where, and the type follows a dash.
		fields := strings.Fields(line)
		if dash := slices.Index(fields, "-"); dash < 5 {
			return
		} else if fields[4] == "/" && slices.Index(fields[dash:], "overlay") == 1 {
			home = layer
		}
		for end, volume := range d.volumes {
			if strings.Contains(fields[3]+"/", end) {
				home = volume
			}
		}
	})
	return home
}

// eachLine reads a file of the kernel whose length a pod chooses. One that has gone has no lines.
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
