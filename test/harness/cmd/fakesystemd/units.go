package main

import (
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

const (
	restartDelay = time.Second
	stopTimeout  = 90 * time.Second
)

// A service describes a unit.
type service struct {
	Name    string
	Log     string
	Restart bool // whenever it exits without being stopped
	Command []string
}

type unit struct {
	service
	process *os.Process   // the latest
	exited  chan struct{} // closed when that has gone
	stopped bool
}

func (u *unit) running() bool {
	select {
	case <-u.exited:
		return false
	default:
		return true
	}
}

// units does one thing at a time, so a stop holds up whatever comes next.
type units struct {
	mu  sync.Mutex
	all map[string]*unit
}

func (s *units) run(description service) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all[description.Name] != nil {
		return fmt.Errorf("unit %s exists already", description.Name)
	}
	u := &unit{service: description}
	if err := s.start(u); err != nil {
		return err
	}
	s.all[u.Name] = u
	return nil
}

// pids gives each unit's process, or 0.
func (s *units) pids() map[string]uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	pids := map[string]uint32{}
	for name, u := range s.all {
		if pids[name] = 0; u.running() {
			pids[name] = uint32(u.process.Pid)
		}
	}
	return pids
}

// control carries out a verb of systemctl. Signals go to the main process alone.
func (s *units) control(verb, name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.all[name]
	if u == nil {
		return fmt.Errorf("unit %s is not loaded", name)
	}
	slog.Info("control", "verb", verb, "unit", name)
	switch verb {
	case "reset-failed": // starts are not limited
	case "kill":
		_ = u.process.Signal(syscall.SIGTERM) // it may have exited
	case "stop":
		u.stop()
	case "restart":
		u.stop()
		return s.start(u)
	case "start":
		if !u.running() {
			return s.start(u)
		}
	default:
		return unknown([]string{verb})
	}
	return nil
}

func (u *unit) stop() {
	u.stopped = true
	process := u.process
	_ = process.Signal(syscall.SIGTERM) // it may have exited
	defer time.AfterFunc(stopTimeout, func() { _ = process.Kill() }).Stop()
	<-u.exited
}

func (s *units) start(u *unit) error {
	log, err := os.OpenFile(u.Log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd := exec.Command(u.Command[0], u.Command[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	u.process, u.exited, u.stopped = cmd.Process, exited, false
	go func() {
		slog.Info("exited", "unit", u.Name, "err", cmd.Wait())
		close(exited)
		if u.Restart {
			time.AfterFunc(restartDelay, func() { s.revive(u) })
		}
	}()
	return nil
}

func (s *units) revive(u *unit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !u.stopped && !u.running() {
		slog.Info("restarted", "unit", u.Name, "err", s.start(u))
	}
}
