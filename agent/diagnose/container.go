package diagnose

import (
	"cmp"
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod/plan"
	"keelson/internal/diagnosis"
	"keelson/internal/podspec"
)

// container adds the state of a container's latest instance, and its probes.
func (c *podChain) container(spec *v1.Container, role podspec.Role) {
	status := plan.ContainerStatus(&c.Pod.Status, spec.Name)
	if status == nil {
		return
	}
	name, subject := "run "+spec.Name, "container "+spec.Name
	if role == podspec.Init || role == podspec.Sidecar {
		subject = "init " + subject
	}
	info := c.Containers[spec.Name]
	if info.PostStartError != "" && !c.deleted() {
		c.check("poststart "+spec.Name, c.quote(info.PostStartError), &diagnosis.Problem{
			Summary: "the postStart hook of " + subject + " failed", Cause: c.quote(info.PostStartError),
			Remedy: "correct the hook; it may run before the program is up", RetryAt: info.RestartAt,
		})
	}
	if running := status.State.Running; running != nil {
		var problem *diagnosis.Problem
		if role == podspec.Init && !c.Terminating {
			problem = &diagnosis.Problem{
				Summary: fmt.Sprintf("%s has run for %s and not finished", subject, diagnosis.FormatDuration(c.now.Sub(running.StartedAt.Time))),
				Remedy:  "its log may say what it waits for", Log: c.log(status.ContainerID),
			}
		}
		note := ""
		if last := status.LastTerminationState.Terminated; last != nil {
			note = fmt.Sprintf("restart %d; the run before %s", status.RestartCount, describeExit(last))
		}
		c.add(c.span(name, diagnosis.Running, running.StartedAt.Time, time.Time{}, note), problem)
		if role == podspec.App || role == podspec.Sidecar {
			c.probes(spec, status, subject)
		}
		return
	}

	last := cmp.Or(status.State.Terminated, status.LastTerminationState.Terminated)
	if last == nil {
		return
	}
	restarts := status.State.Terminated == nil
	step := c.span(name, diagnosis.Done, last.StartedAt.Time, last.FinishedAt.Time, describeExit(last))
	// A sidecar is stopped when the rest have ended, however they did.
	stoppedSidecar := c.Terminating && role == podspec.Sidecar
	blameless := stoppedSidecar || restarts && last.Reason == plan.RestartingAllReason
	if last.ExitCode != 0 && !blameless {
		step.State = diagnosis.Failed
	}
	if last.ExitCode == 0 && (!restarts || role == podspec.Init) || blameless || role == podspec.Ephemeral || c.deleted() {
		c.add(step, nil)
		return
	}
	problem := &diagnosis.Problem{
		Summary: subject + " " + describeExit(last), Cause: c.quote(last.Message), Remedy: exitRemedy(spec, last),
		RetryAt: info.RestartAt, Log: c.log(last.ContainerID),
	}
	if last.Reason == "StartError" {
		problem.Cause = last.Message // the runtime's words
	}
	if strings.HasPrefix(info.KillCause, "Stopping container") {
		problem.Summary, problem.Cause, problem.Remedy = "the node stopped "+subject, "its sandbox had ended", sandboxRemedy
	} else if info.KillCause != "" {
		problem.Summary, problem.Cause = "the node stopped "+subject, info.KillCause
		if info.ProbeMessage != "" {
			problem.Cause += ": " + info.ProbeMessage
			problem.Remedy = probeRemedy(spec, info.ProbeMessage)
		}
	}
	if restarts && status.RestartCount > 0 {
		problem.Summary += fmt.Sprintf(", and has ended %d times", status.RestartCount+1)
	}
	c.add(step, problem)
}

func (c *podChain) probes(spec *v1.Container, status *v1.ContainerStatus, subject string) {
	started := status.Started != nil && *status.Started
	for _, probe := range []struct {
		kind           string
		applies, holds bool
	}{{"startup", spec.StartupProbe != nil, started}, {"readiness", spec.ReadinessProbe != nil && started, status.Ready}} {
		step := diagnosis.Step{Name: probe.kind + " probe " + spec.Name, State: diagnosis.Done}
		message := c.Containers[spec.Name].ProbeMessage
		switch {
		case !probe.applies || c.Terminating:
		case probe.holds:
			c.add(step, nil)
		case message == "":
			step.State = diagnosis.Running
			c.add(step, &diagnosis.Problem{Summary: fmt.Sprintf("the %s probe of %s has not passed yet", probe.kind, subject), Cause: "it waits for its initial delay, or for its first answers"})
		default:
			step.State, step.Note = diagnosis.Failed, message
			c.add(step, &diagnosis.Problem{Summary: fmt.Sprintf("%s fails its %s probe", subject, probe.kind), Cause: message, Remedy: probeRemedy(spec, message)})
		}
	}
}

// describeExit completes a sentence whose subject is a terminated container.
func describeExit(instance *v1.ContainerStateTerminated) string {
	// The shell's convention, which runtimes follow.
	signal := unix.SignalName(syscall.Signal(instance.ExitCode - 128))
	switch {
	case instance.Reason == "OOMKilled":
		return fmt.Sprintf("was killed for lack of memory (exit code %d)", instance.ExitCode)
	case instance.Reason == "StartError":
		return "could not be started"
	case instance.Reason == plan.RestartingAllReason:
		return "was removed to restart all containers"
	case instance.Reason == plan.LostReason:
		return "is no longer known to the runtime"
	case instance.ExitCode > 128 && signal != "":
		return fmt.Sprintf("was ended by %s (exit code %d), not for lack of memory", signal, instance.ExitCode)
	default:
		return fmt.Sprintf("exited with code %d", instance.ExitCode)
	}
}

// quote returns a text that the pod may have written, or "" if it cannot be redacted.
func (c *podChain) quote(text string) string {
	if c.withheld {
		return ""
	}
	return text
}

func (c *podChain) log(statusID string) []string {
	if c.lastLines == nil {
		return nil
	} else if c.withheld {
		return []string{"[withheld: its Secrets cannot be read, to blank them out]"}
	}
	if instance := plan.Instance(c.Runtime, plan.RuntimeID(statusID)); instance != nil {
		return c.lastLines(instance.LogPath)
	}
	return nil
}
