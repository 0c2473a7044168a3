package logs

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxListed bounds the work on a folder that a pod with a host mount has filled.
const maxListed = 1 << 14

// NextAttempt returns one more than the highest restart count among the logs beside logPath, or 0 if there is none.
func NextAttempt(logPath string) (uint32, error) {
	attempts, err := attemptsBeside(logPath)
	if len(attempts) == 0 {
		return 0, err
	}
	return slices.Max(attempts) + 1, err
}

// RemoveEarlier deletes the logs beside logPath whose restart count is below attempt. It leaves their links dangling.
func RemoveEarlier(logPath string, attempt uint32) error {
	attempts, err := attemptsBeside(logPath)
	for _, earlier := range attempts {
		if earlier < attempt {
			err = errors.Join(err, removeLog(filepath.Join(filepath.Dir(logPath), strconv.Itoa(int(earlier))+".log")))
		}
	}
	return err
}

// attemptsBeside lists the restart counts that have a log, live or rotated, in the folder of logPath.
func attemptsBeside(logPath string) (attempts []uint32, _ error) {
	d, err := openLogDir(logPath)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENOTDIR) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer d.close()
	names, err := d.dir.Readdirnames(maxListed)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for _, name := range names {
		// The bound leaves room to count on in the status's int32.
		stem, _, isLog := strings.Cut(name, ".log")
		if attempt, err := strconv.ParseUint(stem, 10, 30); isLog && err == nil {
			attempts = append(attempts, uint32(attempt))
		}
	}
	slices.Sort(attempts)
	return slices.Compact(attempts), nil
}
