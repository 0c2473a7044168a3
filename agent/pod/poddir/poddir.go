// Package poddir reads and writes the agent's own files in a pod's folder, <root>/pods/<uid>: the hosts
// file, termination messages and the markers of postStart hooks. Package volumes owns the mounts there.
package poddir

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/network/pod/dns"
)

const hostsFile = "etc-hosts"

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
	return d.Path(hostsFile), writeMounted(d.Path(hostsFile), hosts, 0o644)
}

// LacksHosts reports whether the hosts file is missing.
func (d Dir) LacksHosts() bool { return missing(d.Path(hostsFile)) }

// LacksUserNamespace reports whether the record of the pod's user namespace is missing.
func (d Dir) LacksUserNamespace() bool { return missing(d.Path("userns")) }

func missing(path string) bool {
	_, err := os.Lstat(path)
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
