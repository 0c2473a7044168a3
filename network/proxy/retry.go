package proxy

import (
	"context"
	"math"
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

func toKernel(kind, object string) writes.Write {
	return writes.Write{Target: writes.Kernel, Kind: kind, Object: object}
}

// slowRetries are for what no request waits for.
func slowRetries() wait.Backoff {
	return wait.Backoff{Duration: time.Second, Factor: 2, Steps: math.MaxInt32, Cap: time.Minute}
}

// keepTrying returns once a write has succeeded, or ctx has ended.
func keepTrying(ctx context.Context, w writes.Write, try func() error) {
	for pauses := slowRetries(); ; {
		err := try()
		if writes.Report(ctx, w, err); err == nil || !wake.Sleep(ctx, pauses.Step(), nil) {
			return
		}
	}
}
