package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/cmd/keelson/internal/poll"
	"keelson/internal/atomicfile"
)

// A step is one change or wait. Each may be repeated, so a command that was cut short is simply run again.
type step struct {
	say string
	// do is nil for advice.
	do func(context.Context) error
}

// perform prints the steps, and takes them unless this is a dry run.
func perform(ctx context.Context, out io.Writer, dryRun bool, steps []step) error {
	for _, s := range steps {
		text := s.say
		if s.do != nil {
			text = "* " + text
		}
		// A terminal that has gone must not leave the node half switched.
		_, _ = fmt.Fprintln(out, strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n    "))
		if dryRun || s.do == nil {
			continue
		}
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
		if err := s.do(ctx); err != nil {
			first, _, _ := strings.Cut(s.say, "\n")
			// Not wrapped: an interruption must fail the command too.
			return fmt.Errorf("%s: %v", strings.TrimSuffix(first, ":"), err)
		}
	}
	return nil
}

func holds(path, text string) bool {
	have, err := os.ReadFile(path)
	return err == nil && string(have) == text
}

func write(path, text string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(path, []byte(text), 0o644)
}

func (s *survey) keepSpare(context.Context) error {
	program, err := os.ReadFile(filepath.Join(s.proc, "self/exe"))
	if err := errors.Join(err, os.MkdirAll(filepath.Dir(s.spare), 0o755)); err != nil {
		return err
	}
	return atomicfile.Write(s.spare, program, 0o755)
}

func remove(path string) error {
	if err := os.Remove(path); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	return nil
}

func (s *survey) reload(ctx context.Context) error {
	_, err := s.systemctl(ctx, "daemon-reload")
	return err
}

func (s *survey) restart(ctx context.Context) error {
	if err := s.reload(ctx); err != nil {
		return err
	}
	// An agent that failed over and over may have used up the unit's starts. If not, there is nothing to reset.
	_, _ = s.systemctl(ctx, "reset-failed", unitName)
	_, err := s.systemctl(ctx, "restart", unitName)
	return err
}

// awaitHealthy waits until one process of the unit, running a program, has been healthy for a while.
func (s *survey) awaitHealthy(ctx context.Context, program string) error {
	began := time.Now()
	var pid string
	var since time.Time
	var ended error
	lastSeen := began
	err := poll.Until(ctx, s.timeout, func(ctx context.Context) error {
		running := s.mainProcess(ctx)
		err := fmt.Errorf("%s does not run %s", unitName, program)
		if filepath.Base(running.program) == filepath.Base(program) {
			err = s.healthy(ctx, began)
			lastSeen = time.Now()
		} else if time.Since(lastSeen) > 3*s.steady {
			// Waiting on would only let the node's lease run out.
			ended = err
			return nil
		}
		if err != nil {
			pid = ""
			return err
		}
		if running.pid != pid {
			pid, since = running.pid, time.Now()
		}
		if time.Since(since) < s.steady {
			return errors.New("it does not stay up")
		}
		return nil
	})
	return errors.Join(err, ended)
}

func (s *survey) healthy(ctx context.Context, began time.Time) error {
	if s.cfg != nil && *s.cfg.HealthzPort > 0 {
		if _, err := fetch(ctx, s.cfg.HealthzBindAddress, int(*s.cfg.HealthzPort), "/healthz"); err != nil {
			return err
		}
	}
	if s.node == nil {
		return nil
	}
	// Until the new agent has reached the API server, the Node shows the old one's word.
	lease, err := s.asNode.Leases(v1.NamespaceNodeLease).Get(ctx, s.node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if lease.Spec.RenewTime == nil || lease.Spec.RenewTime.Time.Before(began) {
		return errors.New("it has not renewed the node's lease")
	}
	node, err := s.asNode.Nodes().Get(ctx, s.node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if now := readiness(node); now.Status != v1.ConditionTrue && readiness(s.node).Status == v1.ConditionTrue {
		return fmt.Errorf("the node is no longer Ready: %s", now.Message)
	}
	return nil
}

func readiness(node *v1.Node) v1.NodeCondition {
	if i := slices.IndexFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady }); i >= 0 {
		return node.Status.Conditions[i]
	}
	return v1.NodeCondition{}
}
