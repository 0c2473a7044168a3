package cgroup

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/writes"
)

// busyUntil is a kernel whose pods use more memory than any limit for a while.
type busyUntil struct {
	kernel
	end time.Time
}

func (k busyUntil) Write(file, value string) error {
	if strings.HasSuffix(file, "memory.limit_in_bytes") && time.Now().Before(k.end) {
		return unix.EBUSY
	}
	return k.kernel.Write(file, value)
}

func TestANodeLimitBelowWhatIsInUseIsSetOnceItFits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, failures := newFakeHost(t, false), writes.New()
		tree, err := newTree(Options{PerQOS: true, Enforce: true, QOSReservedPercent: new(int64(0)), Limit: v1.ResourceList{"memory": resource.MustParse("1Mi")}}, m.mount, busyUntil{m, time.Now().Add(2 * time.Hour)}, m)
		must(t, err)
		must(t, tree.Setup())
		ctx, stop := context.WithCancel(writes.With(t.Context(), failures))
		defer stop()
		go func() { _ = tree.Run(ctx) }()
		time.Sleep(time.Hour + time.Millisecond)
		if list := failures.List(); len(list) != 1 {
			t.Fatalf("failing writes: %v", list)
		}
		time.Sleep(time.Hour + time.Minute)
		if list := failures.List(); len(list) != 0 {
			t.Errorf("failing writes: %v", list)
		}
		m.expect(map[string]string{"memory/kubepods/memory.limit_in_bytes": "1048576"})
	})
}
