package proxy

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"keelson/internal/wake"
	"keelson/internal/writes"
)

// The kinds of the proxy half's writes to the kernel.
const (
	rulesKind     = "Service rules"
	repairKind    = "repair of Service rules"
	leftoversKind = "removal of old Service rules"
	sysctlsKind   = "conntrack settings"
	portKind      = "proxy port"
)

func kernelWrite(kind, object string) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: kind, Object: object}
}

// slowBackoff is for background work that no client waits for.
func slowBackoff() wait.Backoff { return wake.Backoff(time.Second, time.Minute) }

// retryWrite calls try until it succeeds or ctx ends, and reports each result.
func retryWrite(ctx context.Context, w writes.Write, backoff wait.Backoff, try func() error) {
	for {
		err := try()
		if writes.Report(ctx, w, err); err == nil || !wake.Sleep(ctx, backoff.Step(), nil) {
			return
		}
	}
}
