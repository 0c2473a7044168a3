package logs

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// reopenTimeout bounds the runtime's answer to ReopenContainerLog.
const reopenTimeout = 30 * time.Second

// A Runtime is the part of CRI that rotation needs.
type Runtime interface {
	ReopenContainerLog(ctx context.Context, in *rt.ReopenContainerLogRequest, opts ...grpc.CallOption) (*rt.ReopenContainerLogResponse, error)
}

func reopen(ctx context.Context, runtime Runtime, containerID string) error {
	// A shutdown lets the call finish, so that no container is left writing to a rotated file.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reopenTimeout)
	defer cancel()
	if _, err := runtime.ReopenContainerLog(ctx, &rt.ReopenContainerLogRequest{ContainerId: containerID}); err != nil {
		return fmt.Errorf("have the runtime reopen the log: %w", err)
	}
	return nil
}

// rotate renames a log and has the runtime open a new one, leaving at most maxFiles files in all. If the log
// is missing, it only asks for a new one.
func rotate(ctx context.Context, runtime Runtime, containerID, logPath string, maxFiles int) error {
	d, err := openLogDir(logPath)
	if errors.Is(err, fs.ErrNotExist) {
		return restore(ctx, runtime, containerID, logPath)
	} else if err != nil {
		return err
	}
	defer d.close()
	names, err := d.rotated()
	if err != nil {
		return err
	}
	name := d.rotatedName(names, time.Now())
	if err := d.rename(d.live, name); errors.Is(err, fs.ErrNotExist) {
		return reopen(ctx, runtime, containerID)
	} else if err != nil {
		return err
	}
	if err := reopen(ctx, runtime, containerID); err != nil {
		// The container may have just exited, and then its log must go back to the log path. But a new file there
		// means that the call succeeded and only its reply was lost.
		if _, statErr := os.Lstat(logPath); errors.Is(statErr, fs.ErrNotExist) {
			return errors.Join(err, d.rename(name, d.live))
		}
	}
	keep := max(maxFiles-2, 0)
	return d.removeRotated(names[:max(len(names)-keep, 0)])
}

// restore recreates a log whose directory was removed. Until then the runtime writes to an unlinked file.
func restore(ctx context.Context, runtime Runtime, containerID, logPath string) error {
	if err := os.MkdirAll(filepath.Join(logPath, "../../.."), 0o755); err != nil {
		return err
	}
	var created []string
	d, err := walkToLogDir(logPath, func(parent *os.File, path string) error {
		if err := syscall.Mkdirat(int(parent.Fd()), filepath.Base(path), 0o755); err == nil {
			created = append(created, path)
		} else if !errors.Is(err, fs.ErrExist) {
			return &fs.PathError{Op: "mkdir", Path: path, Err: err}
		}
		return nil
	})
	if err == nil {
		d.close()
		err = reopen(ctx, runtime, containerID)
	}
	if err != nil {
		// The directories may have been removed with their pod, and nothing would remove them again.
		for _, path := range slices.Backward(created) {
			_ = syscall.Rmdir(path) // It fails unless the directory is empty.
		}
	}
	return err
}

// rotatedName names a log that is rotated now. Names sort by age and never
// repeat, even with several rotations in one second.
func (d logDir) rotatedName(rotated []string, now time.Time) string {
	name := d.live + "." + now.Format(stampLayout)
	if len(rotated) == 0 || name > rotated[len(rotated)-1] {
		return name
	}
	newest, _ := d.stamp(rotated[len(rotated)-1])
	return d.live + "." + newest.Add(time.Second).Format(stampLayout)
}

// compressOld compresses all rotated logs but the newest, which log shippers may still be reading.
func compressOld(logPath string) error {
	d, err := openLogDir(logPath)
	if err != nil {
		return err
	}
	defer d.close()
	names, err := d.rotated()
	if err != nil {
		return err
	}
	for _, name := range names[:max(len(names)-1, 0)] {
		// A file that is missing is already compressed, or was removed meanwhile.
		if err := d.compress(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (d logDir) compress(name string) error {
	plain, err := d.openPlain(name)
	if err != nil {
		return err
	}
	defer plain.close()
	temp := name + tempSuffix
	if err := d.remove(temp); err != nil {
		return err
	}
	file, err := openAt(d.dir, temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, plain.info.Mode())
	if err != nil {
		return err
	}
	defer func() { _ = d.remove(temp) }()
	zipped, _ := gzip.NewWriterLevel(file, gzip.BestSpeed) // Only an invalid level fails.
	_, err = io.Copy(zipped, plain.file)
	if err := errors.Join(err, zipped.Close(), file.Close()); err != nil {
		return err
	}
	if _, err := os.Lstat(plain.file.Name()); err != nil {
		return err
	}
	if err := d.rename(temp, name+gzipSuffix); err != nil {
		return err
	}
	return d.remove(name)
}
