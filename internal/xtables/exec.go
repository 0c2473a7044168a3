package xtables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"time"

	"github.com/coreos/go-iptables/iptables"
	"golang.org/x/sync/semaphore"

	"keelson/internal/ipfamily"
)

const (
	// timeout bounds one run of a program. Tens of thousands of rules take minutes.
	timeout = 10 * time.Minute
	// lockWaitSeconds is how long a program waits for the xtables lock.
	lockWaitSeconds = 5
	// maxCalls is how many go-iptables calls may be in flight for one family.
	maxCalls = 4
)

// ErrBusy says that a program found the xtables lock held, ran out of a resource, hung or was killed.
var ErrBusy = errors.New("it may work later")

// inFlight has a semaphore for each family. It is global because a hung process outlives its Tool.
var inFlight = map[ipfamily.Family]*semaphore.Weighted{ipfamily.IPv4: semaphore.NewWeighted(maxCalls), ipfamily.IPv6: semaphore.NewWeighted(maxCalls)}

// call runs a go-iptables call, but returns as soon as ctx ends. The library cannot kill its
// process, so an abandoned call goes on, and counts toward maxCalls until the process exits.
// After an error, the caller must not read what f writes.
func (t *Tool) call(ctx context.Context, f func() error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	done := make(chan error, 1)
	if inFlight[t.Family].Acquire(ctx, 1) == nil {
		go func() {
			defer inFlight[t.Family].Release(1)
			done <- f()
		}()
	}
	select {
	case err := <-done:
		if exit, ok := errors.AsType[*iptables.Error](err); ok {
			_, stderr, _ := strings.Cut(exit.Error(), fmt.Sprintf("exit status %d: ", exit.ExitStatus()))
			return programError(t.program, &exit.ExitError, stderr)
		}
		return programError(t.program, err, "")
	case <-ctx.Done():
		return fmt.Errorf("%s: %w (%w)", t.program, ctx.Err(), ErrBusy)
	}
}

// run runs a program directly, and kills it when ctx ends.
func run(ctx context.Context, input []byte, program string, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.CombinedOutput()
	return programError(program, err, string(output))
}

// programError adds a failed program's name and output to its error, and ErrBusy where that applies.
func programError(program string, err error, output string) error {
	if err == nil {
		return nil
	}
	// The nft variant exits with this status for a lack of rights too.
	const resourceProblem = 4
	if exit, ok := errors.AsType[*exec.ExitError](err); ok &&
		(!exit.Exited() || exit.ExitCode() == resourceProblem && !strings.Contains(output, "Permission denied")) {
		err = fmt.Errorf("%w (%w)", err, ErrBusy)
	}
	return fmt.Errorf("%s: %w: %s", program, err, strings.TrimSpace(output))
}
