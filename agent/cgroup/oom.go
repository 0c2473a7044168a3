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
)

// An oomCounter watches the number of OOM kills in one cgroup.
type oomCounter interface {
	// kills returns the number so far. It fails once the cgroup is gone or empty.
	kills() (int64, error)
	// wait returns when the number may have changed, and at once when ctx ends.
	wait(ctx context.Context) error
	close()
}

// WatchOOM calls killed with the total of a container's OOM-killed processes each time it rises. The total
// includes kills from before the call, and may include the main process. containerID has no runtime scheme.
//
// It returns nil once ctx ends or the container is gone: its cgroup is removed or, on v2, which
// has no event for removal, is empty. It holds no thread while it waits. Cgroup v1 signals only
// the kills that a cgroup's limit causes, not those of a system-wide OOM.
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
	dir, found := containerDir(t.dir("memory", t.cgroupOf(pod)), containerID)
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
		err = reportKills(ctx, counter, killed)
	}
	// Whatever failed, it no longer matters if the cgroup went away meanwhile.
	_, statErr := os.Stat(dir)
	if ctx.Err() != nil || errors.Is(statErr, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) || errors.Is(err, errEmpty) {
		return nil
	}
	return fmt.Errorf("watch cgroup %s for OOM kills: %w", dir, err)
}

var errEmpty = errors.New("the cgroup has no processes")

func reportKills(ctx context.Context, counter oomCounter, killed func(int64)) error {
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

// parseField returns one number from a control file of "key value" lines. A missing key is an error.
func parseField(text []byte, key string) (int64, error) {
	for line := range strings.Lines(string(text)) {
		if value, ok := strings.CutPrefix(line, key+" "); ok {
			return strconv.ParseInt(strings.TrimSpace(value), 10, 64)
		}
	}
	return 0, fmt.Errorf("the kernel reports no %s", key)
}
