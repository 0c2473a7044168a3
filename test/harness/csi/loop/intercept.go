package loop

import (
	"context"
	"log/slog"
	"os"
	"path"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// intercept holds and logs the calls about a volume, and lets one take effect at a time.
func (d *Driver) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (reply any, err error) {
	about, ok := request.(interface{ GetVolumeId() string })
	if !ok {
		return handle(ctx, request)
	}
	id, method := about.GetVolumeId(), path.Base(info.FullMethod)
	if id == "" {
		return nil, missing("volume_id")
	}
	defer func() {
		outcome := status.Convert(err)
		if err := d.Store.record(id, Call{time.Now(), d.Node, method, outcome.Code(), outcome.Message()}); err != nil {
			slog.Error("cannot log a call", "error", err)
		}
	}()
	if err := d.Store.Hold(id, method, Before).wait(ctx); err != nil {
		return nil, err
	}
	lock, _ := d.locks.LoadOrStore(id, new(sync.Mutex))
	lock.(*sync.Mutex).Lock()
	reply, err = handle(ctx, request)
	lock.(*sync.Mutex).Unlock()
	if err != nil {
		return nil, err
	}
	return reply, d.Store.Hold(id, method, After).wait(ctx)
}

func (h Hold) wait(ctx context.Context) error {
	if !exists(string(h)) {
		return nil
	}
	if err := os.WriteFile(string(h)+".reached", nil, 0o644); err != nil {
		return err
	}
	for released := false; !released; {
		// The last pause gives gRPC time to cancel the call of a client that was killed before the release.
		released = !exists(string(h))
		select {
		case <-ctx.Done():
			return status.FromContextError(ctx.Err()).Err()
		case <-time.After(50 * time.Millisecond):
		}
	}
	return nil
}

func missing(fields string) error { return status.Error(codes.InvalidArgument, "want "+fields) }

func outOfOrder(format string, args ...any) error {
	return status.Errorf(codes.FailedPrecondition, format, args...)
}

// size returns a volume's capacity, or NotFound.
func (d *Driver) size(id string) (int64, error) {
	info, err := os.Stat(d.Store.Image(id))
	if err != nil {
		return 0, status.Error(codes.NotFound, err.Error())
	}
	return info.Size(), nil
}
