package main

import (
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// The ways in which containerd spoils a run whose process may have begun. No agent can prevent them.
const (
	cutOff    = "containerd killed it as its caller died, or as containerd stopped"
	unsaved   = "containerd killed it for lack of room to save its state"
	lostStart = "containerd restarted during its start, and lost hold of it"
	lostExit  = "containerd restarted as it ended, and lost its exit code"
)

type span struct{ from, to time.Time }

func (s span) meets(others []span) bool {
	return slices.ContainsFunc(others, func(o span) bool { return !o.to.Before(s.from) && !o.from.After(s.to) })
}

// A faultLog holds a node's faults and reported failures, by which containerd's log is interpreted.
type faultLog struct {
	mu                         sync.Mutex
	kills, restarts, fullDisks []span
	// givenUp lists the containers of which containerd reported a failed start, or that it has no exit code.
	givenUp []string
	// inDoubt lists those that the agent reported as lost. Only a start that containerd never answered explains that.
	inDoubt []string
}

// during notes that a fault has lasted from a moment until now.
func (w *faultLog) during(faults *[]span, from time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	*faults = append(*faults, span{from, time.Now()})
}

// A history is what became of all the starts of one container of one pod.
type history struct {
	// sound counts the runs that containerd started, and kept hold of.
	sound int
	// spoiled has the cause of each run that containerd spoiled.
	spoiled []string
	// refused counts the starts that failed before any process began, with a full disk or a restart of containerd.
	refused int
}

// An instance is one container ID in containerd's log.
type instance struct {
	*history
	asked time.Time
	// starting holds from a call of StartContainer to its answer. A restart of containerd leaves that call abandoned.
	starting, abandoned bool
	started             bool
	// stopped means that the agent asked for its end, after which nothing is containerd's doing.
	stopped bool
}

func (c *instance) lose() {
	switch {
	case c.stopped:
	case c.abandoned:
		c.spoiled = append(c.spoiled, lostStart)
	case c.started:
		c.sound, c.spoiled = c.sound-1, append(c.spoiled, lostExit)
	}
	c.abandoned, c.started = false, false
}

func (w *faultLog) classifyFailure(c *instance, line string, call span) {
	switch {
	case strings.Contains(line, "failed to set starting state"): // the answer to a second call
		return
	case strings.Contains(line, "failed to start containerd task") && (call.meets(w.kills) || call.meets(w.restarts)):
		c.spoiled = append(c.spoiled, cutOff)
	case strings.Contains(line, "failed to update container") && call.meets(w.fullDisks):
		c.spoiled = append(c.spoiled, unsaved)
	case call.meets(w.fullDisks) || call.meets(w.restarts):
		c.refused++
	}
	c.starting = false
}

// histories reads containerd's log, and returns the history of each "pod container".
func (w *faultLog) histories(log string) map[string]*history {
	w.mu.Lock()
	defer w.mu.Unlock()
	sandbox := regexp.MustCompile(`RunPodSandbox for name:"([^"]+)".* returns sandbox id "(\w+)"`)
	container := regexp.MustCompile(`CreateContainer within sandbox "(\w+)" for name:"([^"]+)".* returns container id "(\w+)"`)
	event := regexp.MustCompile(`^time="([^"]+)" level=\w+ msg="(StartContainer for|StopContainer for|Kill container|` +
		`Failed to load container status for|cleaning leaked shim process)(?: "|".* id=)(\w+)(.*)`)
	pods, instances, all := map[string]string{}, map[string]*instance{}, map[string]*history{}
	for line := range strings.Lines(strings.ReplaceAll(log, `\"`, `"`)) {
		if strings.Contains(line, `msg="starting containerd"`) {
			for _, c := range instances {
				c.starting, c.abandoned = false, c.abandoned || c.starting
			}
		} else if m := sandbox.FindStringSubmatch(line); m != nil {
			pods[m[2]] = m[1]
		} else if m := container.FindStringSubmatch(line); m != nil && pods[m[1]] != "" {
			name := pods[m[1]] + " " + m[2]
			if all[name] == nil {
				all[name] = &history{}
			}
			instances[m[3]] = &instance{history: all[name]}
		} else if m := event.FindStringSubmatch(line); m != nil && instances[m[3]] != nil {
			at, _ := time.Parse(time.RFC3339Nano, m[1]) // without a time, no fault is met
			w.follow(instances[m[3]], at, m[2], m[4])
		}
	}
	for _, id := range w.givenUp {
		if c := instances[id]; c != nil {
			c.lose()
		}
	}
	for _, id := range w.inDoubt {
		if c := instances[id]; c != nil && c.abandoned {
			c.lose()
		}
	}
	return all
}

// follow takes in one line of the log: what it begins with, and what comes after the container's ID.
func (w *faultLog) follow(c *instance, at time.Time, what, rest string) {
	switch what {
	case "StopContainer for", "Kill container":
		c.stopped = true
	case "cleaning leaked shim process": // logged only of a shim that has no process left
		c.lose()
	case "Failed to load container status for":
		// Of a container that had started, only containerd's own pipes are beyond the agent's reach.
		if c.abandoned || strings.Contains(rest, "error creating fifo") {
			c.lose()
		}
	default:
		switch {
		case strings.HasPrefix(rest, `" returns successfully`):
			c.starting, c.started, c.sound = false, true, c.sound+1
		case strings.HasPrefix(rest, `" failed`):
			w.classifyFailure(c, rest, span{c.asked, at})
		case !c.starting:
			if c.abandoned { // containerd shows it as never started, whether it ran or not
				c.lose()
			}
			c.starting, c.asked = true, at
		}
	}
}
