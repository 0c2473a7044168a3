package cni

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"keelson/internal/crio"
)

func newCRIOMachine(t *testing.T) *machine {
	m := newMachine(t)
	m.crio = &crio.Config{NetworkDir: m.conf + "/", PluginDirs: []string{m.bin}}
	m.write(m.conf+"/1-broken.conflist", "{")
	m.write(m.conf+"/2-unplugged.conflist", `{"cniVersion": "1.0.0", "name": "unplugged", "plugins": [{"type": "absent"}]}`)
	return m
}

func TestCRIOsFilesAreAtFaultOnlyIfItCanUseNone(t *testing.T) {
	m := newCRIOMachine(t)
	faults := func() string {
		layout, err := Locate(t.Context(), m)
		m.must(err)
		return strings.Join(layout.Diagnose(t.Context()), "\n")
	}
	if got := faults(); !strings.Contains(got, m.conf+"/1-broken.conflist, line 1") || !strings.HasSuffix(got, `"absent" is not in `+m.bin) {
		t.Errorf("with no usable file: %s", got)
	}
	m.write(m.conf+"/3-pods.conflist", podsNetwork)
	if got := faults(); got != "" {
		t.Errorf("with a usable file: %s", got)
	}
	m.crio.DefaultNetwork = "multus"
	if got := faults(); !strings.Contains(got, `cni_default_network is "multus"`) {
		t.Errorf("without the default network: %s", got)
	}
	m.crio = &crio.Config{}
	if layout, err := Locate(t.Context(), m); err != nil || !layout.Assumed {
		t.Errorf("without CRI-O's settings: %+v, %v", layout, err)
	}
}

func TestCRIOsNetworkIsReclaimedOnceNoStartCanLast(t *testing.T) {
	m := newCRIOMachine(t)
	m.write(m.conf+"/3-pods.conflist", podsNetwork)
	m.write(m.conf+"/4-podman.conflist", strings.Replace(podsNetwork, "pods", "podman", 1))
	m.lease("pods/10.0.0.1", sandboxID("a"))
	m.lease("podman/10.88.0.1", sandboxID("b"))
	r := m.reclaimer()
	m.must(errors.Join(m.sweepAfter(r, 0), m.sweepAfter(r, r.period+5*time.Minute)))
	m.wantLeases("10.0.0.1")
	m.must(m.sweepAfter(r, 2*time.Minute))
	m.wantLeases("")
	if strings.Contains(m.calls(), sandboxID("b")) {
		t.Errorf("another network was touched:\n%s", m.calls())
	}
}

func TestAPluginIsAskedForItsVersionAgainOnlyAfterAFailureOrAChange(t *testing.T) {
	m := newCRIOMachine(t)
	m.write(m.conf+"/3-pods.conflist", podsNetwork)
	r := m.reclaimer()
	wantRuns := func(when string, want int) {
		t.Helper()
		if got := strings.Count(m.calls(), "wire VERSION"); got != want {
			t.Fatalf("%s, the plugin had run %d times, want %d", when, got, want)
		}
	}
	_, err := Locate(t.Context(), m)
	m.must(err)
	wantRuns("after Locate", 0)
	m.write(m.state+"/fail-VERSION", "")
	m.must(errors.Join(m.sweepAfter(r, 0), os.Remove(m.state+"/fail-VERSION"), m.sweepAfter(r, 0), m.sweepAfter(r, 0)))
	wantRuns("after a failure and two more scans", 2)
	m.write(m.bin+"/wire", strings.ReplaceAll(script, "STATE", m.state)+"# upgraded\n")
	m.must(m.sweepAfter(r, 0))
	wantRuns("after an upgrade", 3)
}

func TestTheReclaimerEndsIfTheRuntimeNeverNamesItsNetworks(t *testing.T) {
	for _, recovers := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			m := newMachine(t)
			m.crio = &crio.Config{}
			r := m.reclaimer()
			if recovers {
				r.runtime = &slowOnce{machine: m}
			}
			ctx, cancel := context.WithTimeout(t.Context(), (maxAssumed+1)*r.period)
			defer cancel()
			m.must(r.Run(ctx))
			if ranOn := ctx.Err() != nil; ranOn != recovers {
				t.Errorf("with a runtime that recovers: %t, it ran to the end: %t", recovers, ranOn)
			}
		})
	}
}

// slowOnce is a CRI-O whose settings cannot be read the first time.
type slowOnce struct {
	*machine
	asked bool
}

func (s *slowOnce) CRIO(context.Context) *crio.Config {
	if !s.asked {
		s.asked = true
		return &crio.Config{}
	}
	return &crio.Config{NetworkDir: s.conf}
}
