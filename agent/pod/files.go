package pod

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/internal/podspec"
	"keelson/network/pod/dns"
)

const hostsFile = "etc-hosts"

func (w *worker) writeHosts(pod *v1.Pod) (string, error) {
	var ips []string
	for _, ip := range pod.Status.PodIPs {
		ips = append(ips, ip.IP)
	}
	hosts, err := dns.Hosts(pod, ips, w.DNS.ClusterDomain)
	if err != nil {
		return "", err
	}
	path := w.podPath(hostsFile)
	return path, writeMounted(path, hosts, 0o644)
}

// writeMounted writes a file that running containers may have mounted. It does so in
// place, and only when it must, since they see it empty for an instant.
func writeMounted(path string, data []byte, mode fs.FileMode) error {
	if current, err := readEnd(path, int64(len(data))+1); err == nil && bytes.Equal([]byte(current), data) {
		return nil
	}
	// A runtime that finds the source of a mount missing makes a folder there.
	_ = unix.Rmdir(path)
	return errors.Join(os.WriteFile(path, data, mode), os.Chmod(path, mode))
}

// newTerminationLog makes an empty file that any user in a container may write.
func newTerminationLog(dir string) (string, error) {
	file, err := os.CreateTemp(dir, "")
	if err != nil {
		return "", err
	}
	return file.Name(), errors.Join(file.Chmod(0o666), file.Close())
}

func missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// lacksFiles reports whether restoreFiles has work to do. Any goroutine may call it.
func (w *worker) lacksFiles() bool {
	v := w.snapshot.Load()
	running := slices.ContainsFunc(v.runtime.Containers, (*cri.Container).Running)
	return running && (missing(w.podPath(hostsFile)) || podspec.HasUserNamespace(v.pod) && missing(w.podPath("userns")))
}

// restoreFiles puts back what has been removed of a running pod's files, apart from its volumes and logs.
func (w *worker) restoreFiles(pod *v1.Pod) {
	s, due := &w.state, w.filesDue
	w.filesDue = false
	sandbox := s.Sandbox()
	if !due || len(w.watched) == 0 || sandbox == nil || s.Gone {
		return
	}
	err := errors.Join(os.MkdirAll(w.podPath(), 0o750), w.UserNamespaces.Adopt(w.uid, sandbox.UserNamespace))
	// One that is there may have the pod's own edits.
	if missing(w.podPath(hostsFile)) {
		_, failed := w.writeHosts(pod)
		err = errors.Join(err, failed)
	}
	if err != nil {
		w.log.Warn("Cannot put back a pod's files", "err", err)
	}
}
