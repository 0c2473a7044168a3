package logs

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/wake"
)

const (
	linkSuffix = ".log"
	// maxName is the longest file name that Linux file systems take.
	maxName = 255
)

// linkPath returns the path of a log's symlink. Log shippers parse the pod and container out of its name.
func linkPath(containersDir, namespace, pod, container, containerID string) (string, error) {
	name := fmt.Sprintf("%s_%s_%s-%s", pod, namespace, container, containerID)
	if strings.Contains(name, "/") {
		return "", fmt.Errorf("the name of log link %q has a slash", name)
	}
	return filepath.Join(containersDir, name[:min(len(name), maxName-len(linkSuffix))]+linkSuffix), nil
}

// Link creates the symlink in containersDir to a container's log, unless it exists.
func Link(containersDir string, pod *v1.Pod, containerName, containerID, logPath string) error {
	link, err := linkPath(containersDir, pod.Namespace, pod.Name, containerName, containerID)
	if err != nil {
		return err
	}
	if target, err := os.Readlink(link); err == nil && target == logPath {
		return nil
	}
	if err := os.MkdirAll(containersDir, 0o755); err != nil {
		return err
	}
	// A truncated name may be in use by an earlier instance of the container.
	if err := ignoreMissing(os.Remove(link)); err != nil {
		return err
	}
	// KeepLinks may have created it meanwhile.
	if err := os.Symlink(logPath, link); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// Remove deletes the link, the log and the rotated logs of a dead container.
func Remove(containersDir, podNamespace, podName, containerName, containerID, logPath string) error {
	link, err := linkPath(containersDir, podNamespace, podName, containerName, containerID)
	if err != nil {
		return err
	}
	if target, err := os.Readlink(link); err == nil && (target == logPath || logPath == "") {
		if err := ignoreMissing(os.Remove(link)); err != nil {
			return err
		}
	}
	if logPath == "" {
		return nil
	}
	return removeLog(logPath)
}

// removeLog deletes a log and its rotated parts.
func removeLog(logPath string) error {
	d, err := openLogDir(logPath)
	if errors.Is(err, syscall.ENOTDIR) {
		// A symlink has replaced the directory. No log is left, and an error would block the pod's removal for ever.
		return nil
	} else if err != nil {
		return ignoreMissing(err)
	}
	defer d.close()
	names, err := d.rotated()
	return errors.Join(ignoreMissing(err), d.remove(d.live), d.removeRotated(names))
}

// RemoveDanglingLinks deletes the links in containersDir whose logs are gone.
func RemoveDanglingLinks(containersDir string) error {
	entries, err := os.ReadDir(containersDir)
	errs := []error{ignoreMissing(err)}
	for _, entry := range entries {
		if entry.Type() != fs.ModeSymlink || !strings.HasSuffix(entry.Name(), linkSuffix) {
			continue
		}
		if link := filepath.Join(containersDir, entry.Name()); dangles(link) {
			errs = append(errs, ignoreMissing(os.Remove(link)))
		}
	}
	return errors.Join(errs...)
}

func dangles(link string) bool {
	if _, err := os.Stat(link); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	target, err := os.Readlink(link)
	if err != nil {
		return false
	}
	d, err := openLogDir(target)
	if err != nil {
		return true
	}
	defer d.close()
	// A log is missing for a moment during each rotation.
	names, _ := d.rotated()
	return len(names) == 0
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// KeepLinks recreates the symlinks in containersDir to the tracked logs whenever one of them, or the
// directory, is removed. It runs until ctx ends.
func (r *Rotator) KeepLinks(ctx context.Context, containersDir string) error {
	removed := wake.New()
	// The pause lets a bulk removal finish, so that one pass repairs all of it.
	for failing := false; wake.Sleep(ctx, pollInterval, nil); {
		err := os.MkdirAll(containersDir, 0o755)
		cancel, _ := r.changes.Watch(containersDir+"/.", unix.IN_DELETE|unix.IN_MOVED_FROM, new(removed.Send))
		if err == nil {
			err = r.relink(containersDir)
		}
		if err != nil && !failing {
			slog.Warn("Cannot link the logs of running containers", "err", err)
		}
		failing = err != nil
		wake.Sleep(ctx, resyncInterval, removed)
		cancel()
	}
	return nil
}

func (r *Rotator) relink(containersDir string) (failed error) {
	for _, log := range r.tracked() {
		container := filepath.Dir(log.path)
		// Neither a namespace nor a pod's name can hold an underscore.
		pod := strings.Split(filepath.Base(filepath.Dir(container)), "_")
		if len(pod) != 3 {
			continue
		}
		link, err := linkPath(containersDir, pod[0], pod[1], filepath.Base(container), log.containerID)
		if err == nil {
			err = os.Symlink(log.path, link)
		}
		if err == nil && !r.isTracked(log) {
			// The container has exited meanwhile, and its files may have been removed already.
			err = ignoreMissing(os.Remove(link))
		}
		if !errors.Is(err, os.ErrExist) {
			failed = errors.Join(failed, err)
		}
	}
	return failed
}
