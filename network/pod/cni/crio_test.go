package cni

import (
	"errors"
	"strings"
	"testing"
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
