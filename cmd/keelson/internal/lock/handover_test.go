package lock

import (
	"context"
	"path/filepath"
	"testing"
	"time"
)

func TestTheHolderOfTheLockFileLeavesForTheNext(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	path := filepath.Join(t.TempDir(), "kubelet.lock")
	release, err := Wait(ctx, path)
	must(t, err)
	held, err := UntilWanted(ctx, path)
	must(t, err)
	must(t, held.Err())
	context.AfterFunc(held, release)

	next, err := Wait(ctx, path)
	must(t, err)
	defer next()
	if held.Err() == nil {
		t.Error("two processes held the lock")
	}
	if _, err := Wait(ctx, filepath.Dir(path)); err == nil || ctx.Err() != nil {
		t.Errorf("for a folder, got %v; want an error at once", err)
	}
}
