package cgroup

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/internal/writes"
)

func TestANodeLimitBelowWhatIsInUseIsSetOnceItFits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, failures := newMachine(t, false), writes.New()
		m.refuse = map[string]error{"memory.limit_in_bytes": unix.EBUSY}
		tree, err := newTree(Options{PerQOS: true, Enforce: true, QOSReservedPercent: new(int64(0)), Limit: v1.ResourceList{"memory": resource.MustParse("1Mi")}}, m.mount, m, m)
		must(t, err)
		must(t, tree.Setup())
		ctx, stop := context.WithCancel(writes.With(t.Context(), failures))
		defer stop()
		go func() { _ = tree.Run(ctx) }()
		time.Sleep(time.Hour + time.Millisecond)
		if list := failures.List(); len(list) != 1 {
			t.Fatalf("failing writes: %v", list)
		}
		synctest.Wait()
		clear(m.refuse)
		time.Sleep(time.Minute)
		if list := failures.List(); len(list) != 0 {
			t.Errorf("failing writes: %v", list)
		}
		m.expect(map[string]string{"memory/kubepods/memory.limit_in_bytes": "1048576"})
	})
}
