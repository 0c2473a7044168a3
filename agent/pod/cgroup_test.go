package pod

import (
	"errors"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/writes"
)

func TestACgroupThatCannotBeWrittenIsListedForAsLongAsItIsWanted(t *testing.T) {
	simulate(t, 1, func(t *testing.T, r *rig) {
		failures := writes.New()
		r.stop()
		r.launch(writes.With(t.Context(), failures)).watchAPI(0)
		expect := func(when string, count int) {
			time.Sleep(time.Minute)
			if list := failures.List(); len(list) != count || count > 0 && list[0].String() != "pod cgroup (default/p)" {
				t.Errorf("%s, the failing writes are %v", when, list)
			}
		}
		resize := func(amount string) { r.edit("p", func(p *v1.Pod) { cpu(amount)(&p.Spec) }) }
		r.create("p", v1.RestartPolicyAlways, cpu("1"), program("app", 0, 0))
		expect("at first", 0)
		r.do(func() { r.cgroupFault = errors.New("read-only file system") })
		resize("2")
		expect("in a resize", 1)
		resize("1")
		expect("with the old size back", 0)
		resize("2")
		expect("in another resize", 1)
		r.edit("p", deleted)
		expect("after the pod's end", 0)
	})
}
