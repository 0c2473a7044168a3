// Package poddir reads and writes the agent's own files in a pod's folder, <root>/pods/<uid>: the hosts
// file, termination messages and the markers of postStart hooks. Package volumes owns the mounts there.
package poddir

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/network/pod/dns"
)

// Files in the folder.
const HostsFile, UserNamespaceFile = "etc-hosts", "userns"

// A Dir is the path of one pod's folder.
type Dir string

// New returns the folder of a pod under the kubelet's root folder.
func New(root string, uid types.UID) Dir { return Dir(filepath.Join(root, "pods", string(uid))) }

// Path returns the path of a file in the folder.
func (d Dir) Path(names ...string) string { return filepath.Join(string(d), filepath.Join(names...)) }

// WriteHosts writes the file that is mounted at /etc/hosts, and returns its path.
func (d Dir) WriteHosts(pod *v1.Pod, clusterDomain string) (string, error) {
	var ips []string
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	hosts, err := dns.Hosts(pod, ips, clusterDomain)
	if err != nil {
		return "", err
	}
	return d.Path(HostsFile), writeMounted(d.Path(HostsFile), hosts, 0o644)
}

// Lacks reports whether a file is missing from the folder.
func (d Dir) Lacks(name string) bool {
	_, err := os.Lstat(d.Path(name))
	return errors.Is(err, fs.ErrNotExist)
}

// writeMounted writes a file that running containers may have mounted. It does so in
// place, and only when it must, since they see it empty for an instant.
func writeMounted(path string, data []byte, mode fs.FileMode) error {
	if current, err := readEnd(path, int64(len(data))+1); err == nil && current == string(data) {
		return nil
	}
	// A runtime that finds the source of a mount missing makes a folder there.
	_ = unix.Rmdir(path)
	return errors.Join(os.WriteFile(path, data, mode), os.Chmod(path, mode))
}

// readEnd returns at most the last limit bytes of a regular file.
func readEnd(path string, limit int64) (string, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return "", err
	}
	end, err := io.ReadAll(io.NewSectionReader(file, max(info.Size()-limit, 0), limit))
	return string(end), err
}

// MarkPostStart records that an instance's postStart hook has not ended. Neither the runtime nor the
// status can tell a restarted agent that, and an interrupted hook may leave a container unfit for use.
func (d Dir) MarkPostStart(container, id string) error {
	return os.WriteFile(d.postStartFile(container), []byte(id), 0o600)
}

// UnmarkPostStart records that a container's hook has ended.
func (d Dir) UnmarkPostStart(container string) {
	_ = os.Remove(d.postStartFile(container)) // at worst the hook runs twice, which Kubernetes allows
}

// PendingPostStart returns the ID of the instance whose hook has not ended, or "".
func (d Dir) PendingPostStart(container string) string {
	const maxIDLength = 1024
	id, _ := readEnd(d.postStartFile(container), maxIDLength) // with no file, no hook is pending
	return id
}

func (d Dir) postStartFile(container string) string { return d.Path("keelson_poststart_" + container) }

// LogDirs finds the pods' log folders under root, which are named <namespace>_<name>_<uid>, and returns their paths by UID.
func LogDirs(root string) (map[types.UID][]string, error) {
	entries, err := os.ReadDir(root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	dirs := map[types.UID][]string{}
	for _, entry := range entries {
		if parts := strings.Split(entry.Name(), "_"); entry.IsDir() && len(parts) == 3 && parts[2] != "" {
			uid := types.UID(parts[2])
			dirs[uid] = append(dirs[uid], filepath.Join(root, entry.Name()))
		}
	}
	return dirs, nil
}
