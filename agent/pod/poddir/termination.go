package poddir

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/cri"
	"keelson/cri/logs"
)

// The limits of a termination message, from its file and from the log.
const (
	maxMessageBytes = 4096
	maxLogBytes     = 2048
	maxLogLines     = 80
)

// NewTerminationLog creates an empty file for an instance's termination message, which any user may write.
func (d Dir) NewTerminationLog(container string) (string, error) {
	file, err := os.CreateTemp(d.Path("containers", container), "")
	if err != nil {
		return "", err
	}
	return file.Name(), errors.Join(file.Chmod(0o666), file.Close())
}

// RestoreTerminationLog makes the file of an instance that has not run yet exist, and be empty.
func RestoreTerminationLog(path string) error { return writeMounted(path, nil, 0o666) }

// OwnsTerminationLog is false if the pod has mounted a volume in place of the agent's file.
func (d Dir) OwnsTerminationLog(instance *cri.Container) bool {
	return strings.HasPrefix(instance.TerminationLog, d.Path("containers")+"/")
}

// TerminationMessage returns the message of an exited instance, according to its terminationMessagePolicy.
func (d Dir) TerminationMessage(instance *cri.Container) string {
	var message, lost string
	if d.OwnsTerminationLog(instance) {
		var err error
		if message, err = readEnd(instance.TerminationLog, maxMessageBytes); errors.Is(err, fs.ErrNotExist) {
			lost = "cannot read the termination message: its file was removed from the node"
		} else if err != nil {
			return fmt.Sprintf("cannot read the termination message: %v", err)
		}
	}
	if message == "" && instance.ExitCode != 0 && instance.TerminationMessagePolicy == v1.TerminationMessageFallbackToLogsOnError {
		var err error
		if message, err = logs.Tail(instance.LogPath, maxLogLines, maxLogBytes); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Sprintf("cannot read the end of the log: %v", err)
		}
	}
	return cmp.Or(message, lost)
}
