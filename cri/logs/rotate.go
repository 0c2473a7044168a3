package logs

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"

	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// reopenTimeout bounds the runtime's answer to ReopenContainerLog.
const reopenTimeout = 30 * time.Second

// A Runtime moves a running container's output to a new file at its log path.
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

// rotate sets a log aside and has the runtime begin a new one, leaving at most
// maxFiles files in all. If the log is missing, it only asks for a new one.
func rotate(ctx context.Context, runtime Runtime, containerID, logPath string, maxFiles int) error {
	f, err := openFolder(logPath)
	if errors.Is(err, fs.ErrNotExist) {
		return restore(ctx, runtime, containerID, logPath)
	} else if err != nil {
		return err
	}
	defer f.close()
	names, err := f.rotated()
	if err != nil {
		return err
	}
	name := f.nextName(names, time.Now())
	if err := f.rename(f.live, name); errors.Is(err, fs.ErrNotExist) {
		return reopen(ctx, runtime, containerID)
	} else if err != nil {
		return err
	}
	if err := reopen(ctx, runtime, containerID); err != nil {
		// The container may have just ended; its last lines belong at the log
		// path. But a new file there means that only the reply was lost.
		if _, statErr := os.Lstat(logPath); errors.Is(statErr, fs.ErrNotExist) {
			return errors.Join(err, f.rename(name, f.live))
		}
	}
	keep := max(maxFiles-2, 0)
	return f.removeRotated(names[:max(len(names)-keep, 0)])
}

// restore begins a log whose folder was removed. Until then the runtime writes to a file that nobody can read or rotate.
func restore(ctx context.Context, runtime Runtime, containerID, logPath string) error {
	undo, err := makeFolders(logPath)
	if err == nil {
		err = reopen(ctx, runtime, containerID)
	}
	if err != nil {
		undo() // The folder may have gone with its pod, and nothing would remove it again.
	}
	return err
}

// nextName names a log that is rotated now. Names sort by age and never
// repeat, even with several rotations in one second.
func (f folder) nextName(rotated []string, now time.Time) string {
	name := f.live + "." + now.Format(stampLayout)
	if len(rotated) == 0 || name > rotated[len(rotated)-1] {
		return name
	}
	newest, _ := f.stamp(rotated[len(rotated)-1])
	return f.live + "." + newest.Add(time.Second).Format(stampLayout)
}

// compressOld compresses all rotated logs but the newest, which log shippers may still be reading.
func compressOld(logPath string) error {
	f, err := openFolder(logPath)
	if err != nil {
		return err
	}
	defer f.close()
	names, err := f.rotated()
	if err != nil {
		return err
	}
	for _, name := range names[:max(len(names)-1, 0)] {
		// A file that is missing is already compressed, or was removed meanwhile.
		if err := f.compress(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

func (f folder) compress(name string) error {
	plain, info, err := f.open(name)
	if err != nil {
		return err
	}
	defer func() { _ = plain.Close() }()
	temp := name + tempSuffix
	if err := f.remove(temp); err != nil {
		return err
	}
	file, err := openAt(f.dir, temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, info.Mode())
	if err != nil {
		return err
	}
	defer func() { _ = f.remove(temp) }()
	zipped, _ := gzip.NewWriterLevel(file, gzip.BestSpeed) // Only an invalid level fails.
	_, err = io.Copy(zipped, plain)
	if err := errors.Join(err, zipped.Close(), file.Close()); err != nil {
		return err
	}
	if _, err := os.Lstat(plain.Name()); err != nil {
		return err
	}
	if err := f.rename(temp, name+gzipSuffix); err != nil {
		return err
	}
	return f.remove(name)
}
