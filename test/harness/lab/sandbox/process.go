package sandbox

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"syscall"
)

// A Process identifies one process: its start time distinguishes it from a later one with the same PID.
type Process struct {
	PID     int
	Started string
}

// Find returns the running process with this PID.
func Find(pid int) (Process, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return Process{}, err
	}
	const state, threads, startTime = 0, 17, 19 // counted from the end of the command's name
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	// A zombie's other threads may still hold its sockets.
	if len(fields) <= startTime || fields[state] == "Z" && fields[threads] == "1" {
		return Process{}, fmt.Errorf("process %d has exited", pid)
	}
	return Process{pid, fields[startTime]}, nil
}

// Alive reports whether the process still runs.
func (p Process) Alive() bool {
	now, err := Find(p.PID)
	return err == nil && now == p
}

// Save writes the process to a file that Load reads.
func (p Process) Save(file string) error {
	return os.WriteFile(file, fmt.Appendln(nil, p.PID, p.Started), 0o644)
}

// Load returns the process saved in file, and whether it still runs.
func Load(file string) (Process, bool) {
	var p Process
	text, err := os.ReadFile(file)
	if err != nil {
		return p, false
	}
	_, err = fmt.Sscan(string(text), &p.PID, &p.Started)
	return p, err == nil && p.Alive()
}

func ownedByRoot(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && stat.Uid == 0
}
