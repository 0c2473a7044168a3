package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

const (
	// killRounds allows for processes that fork while they are being killed.
	killRounds = 3
	// exitTimeout is how long the processes of one round get to die.
	exitTimeout = time.Second
)

// Remove kills whatever still runs in a pod's cgroup and removes the cgroup from
// every hierarchy. It succeeds if there is none.
func (t *Tree) Remove(uid types.UID) error {
	if !t.options.PerQOS {
		return nil
	}
	if err := checkUID(uid); err != nil {
		return err
	}
	t.mu.Lock()
	_, known := t.requests[uid]
	t.setRequests(uid, requests{})
	delete(t.requests, uid)
	delete(t.applied, uid)
	t.mu.Unlock()
	if known {
		_ = t.syncQOS()
	}
	for _, class := range qosClasses() {
		if err := t.remove(t.podCgroup(class, uid)); err != nil {
			return err
		}
	}
	return nil
}

func (t *Tree) remove(n cgroupName) error {
	var dirs []string
	for _, mount := range t.mounts.all {
		dir := filepath.Join(mount, t.path(n))
		if _, err := os.Lstat(dir); !errors.Is(err, fs.ErrNotExist) {
			dirs = append(dirs, dir)
		}
	}
	if t.systemd != nil && len(dirs) > 0 {
		// Kill first, or systemd would wait out its stop timeout for each process.
		for _, dir := range dirs {
			kill(processes(dir))
		}
		if err := t.systemd.Stop(n.slice()); err != nil {
			return fmt.Errorf("stop %s: %w", n.slice(), err)
		}
	}
	for _, dir := range dirs {
		err := t.removeTree(dir)
		for round := 0; errors.Is(err, unix.EBUSY) && round < killRounds; round++ {
			kill(processes(dir))
			err = t.removeTree(dir)
		}
		if errors.Is(err, unix.EBUSY) {
			return fmt.Errorf("remove cgroup %s: processes %v have not died of SIGKILL: %w", dir, processes(dir), err)
		} else if err != nil {
			return fmt.Errorf("remove cgroup %s: %w", dir, err)
		}
	}
	return nil
}

func (t *Tree) removeTree(dir string) error {
	err := t.kernel.Rmdir(dir)
	if errors.Is(err, unix.EBUSY) {
		for _, child := range children(dir) {
			if err := t.removeTree(child); err != nil {
				return err
			}
		}
		err = t.kernel.Rmdir(dir)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// processes lists the processes in cgroups and below them. It ignores errors: either the cgroup
// has just been removed, or its removal will fail and report the problem.
func processes(dirs ...string) (pids []int) {
	for _, dir := range dirs {
		text, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for part := range strings.FieldsSeq(string(text)) {
			// A process of another PID namespace is listed as 0, which to kill(2) means our own group.
			if pid, err := strconv.Atoi(part); err == nil && pid > 1 && pid != os.Getpid() {
				pids = append(pids, pid)
			}
		}
		pids = append(pids, processes(children(dir)...)...)
	}
	return pids
}

// kill sends SIGKILL and waits for the exits, which is when a cgroup becomes empty.
func kill(pids []int) {
	for _, pid := range pids {
		_ = unix.Kill(pid, unix.SIGKILL) // it may have exited already
	}
	deadline := time.Now().Add(exitTimeout)
	for _, pid := range pids {
		fd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			continue
		}
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			left := max(time.Until(deadline).Milliseconds(), 0)
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(left))
		}
		_ = unix.Close(fd)
	}
}

// Kill sends SIGKILL to every process in some of a pod's containers, without calling the runtime.
// It spares the rest of the pod's cgroup, where a runtime may keep its monitor processes.
func (t *Tree) Kill(pod *v1.Pod, containerIDs []string) {
	if !t.options.PerQOS || checkUID(pod.UID) != nil {
		return
	}
	var dirs []string
	for _, id := range containerIDs {
		if dir, found := containerDir(t.dir("memory", t.cgroupOf(pod)), id); found {
			// cgroup.kill also catches processes that are forking, but needs cgroup v2 and Linux 5.14.
			_ = t.kernel.Write(filepath.Join(dir, "cgroup.kill"), "1")
			dirs = append(dirs, dir)
		}
	}
	for range killRounds {
		kill(processes(dirs...))
	}
}
