package takeover

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
)

// A step is one change or wait. Each is idempotent, so an interrupted command can be run again.
type step struct {
	message string
	// do is nil for a step that only prints a message.
	do func(context.Context) error
}

// runSteps prints each step and, unless this is a dry run, runs it.
func runSteps(ctx context.Context, out io.Writer, dryRun bool, steps []step) error {
	for _, s := range steps {
		text := s.message
		if s.do != nil {
			text = "* " + text
		}
		// A failed write to a closed terminal must not leave the node half switched.
		_, _ = fmt.Fprintln(out, strings.ReplaceAll(strings.TrimSpace(text), "\n", "\n    "))
		if dryRun || s.do == nil {
			continue
		}
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
		if err := s.do(ctx); err != nil {
			first, _, _ := strings.Cut(s.message, "\n")
			// Not wrapped: an interruption must fail the command too.
			return fmt.Errorf("%s: %v", strings.TrimSuffix(first, ":"), err)
		}
	}
	return nil
}
