package actions

import (
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestOnlyAFreshContainersFailedStartCountsAsAnInstance(t *testing.T) {
	collision := errors.New(`failed to set starting state for container "1": container is already in starting state`)
	for name, c := range map[string]struct {
		err                                error
		found, retry, refused, unstartable bool
	}{
		"a bad command":                      {err: errors.New("no such file"), refused: true, unstartable: true},
		"no answer":                          {err: status.Error(codes.DeadlineExceeded, "")},
		"a dead agent's call is still busy":  {err: collision, found: true, retry: true},
		"that call has just failed":          {err: errors.New("container is in CONTAINER_EXITED state"), found: true, retry: true, unstartable: true},
		"the first try at one that is found": {err: errors.New("busy"), found: true},
	} {
		if refused, unstartable := classifyStartError(c.err, c.found, c.retry); refused != c.refused || unstartable != c.unstartable {
			t.Errorf("%s: refused is %t, and unstartable %t", name, refused, unstartable)
		}
	}
}
