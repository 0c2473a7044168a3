package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

// An oomCounter follows the OOM kills in one cgroup.
type oomCounter interface {
	// kills returns the number so far. It fails once there is nothing left to watch.
	kills() (int64, error)
	// wait returns when the number may have changed, and at once when ctx ends.
	wait(ctx context.Context) error
	close()
}

// WatchOOM calls killed with the number of a container's processes that the OOM
// killer has ended so far, whenever that rises. Kills from before the call count
// too, and so may that of the main process. containerID is the runtime's, without a scheme.
//
// It returns nil once ctx ends or the container is gone: its cgroup is removed,
// or on v2, which announces no removal, is empty. It holds no thread while it waits.
// Cgroup v1 announces only the kills that a limit causes, not those of a machine out of memory.
func (t *Tree) WatchOOM(ctx context.Context, pod *v1.Pod, containerID string, killed func(count int64)) error {
	if !t.options.PerQOS {
		return fmt.Errorf("watch for OOM kills without cgroupsPerQOS: %w", errors.ErrUnsupported)
	}
	if err := checkUID(pod.UID); err != nil {
		return err
	}
	if !isFolderName(containerID) {
		return fmt.Errorf("container ID %q cannot name a cgroup", containerID)
	}
	dir, found := containerDir(t.dir("memory", t.nameOf(podspec.QOS(pod), pod.UID)), containerID)
	if !found {
		return nil
	}
	open := openOOMControl
	if t.mounts.v2 {
		open = openMemoryEvents
	}
	counter, err := open(dir)
	if err == nil {
		defer counter.close()
		err = follow(ctx, counter, killed)
	}
	// Whatever failed, it no longer matters if the cgroup went away meanwhile.
	_, statErr := os.Stat(dir)
	if ctx.Err() != nil || errors.Is(statErr, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) || errors.Is(err, errEmpty) {
		return nil
	}
	return fmt.Errorf("watch cgroup %s for OOM kills: %w", dir, err)
}

var errEmpty = errors.New("the cgroup has no processes")

func follow(ctx context.Context, counter oomCounter, killed func(int64)) error {
	var reported int64
	for {
		count, err := counter.kills()
		if err != nil {
			return err
		}
		if count > reported {
			reported = count
			killed(count)
		}
		if err := counter.wait(ctx); err != nil {
			return err
		}
	}
}

// field reads one number from a control file whose lines are a key and a value.
func field(text []byte, key string) (int64, error) {
	for line := range strings.Lines(string(text)) {
		if value, ok := strings.CutPrefix(line, key+" "); ok {
			return strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		}
	}
	return 0, fmt.Errorf("the kernel reports no %s", key)
}
