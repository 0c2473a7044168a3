package cni

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (m *machine) reclaimer() *Reclaimer {
	r := NewReclaimer(m, time.Hour)
	r.state = m.state
	return r
}

// lease writes a file of host-local's, whose path under networks is name.
func (m *machine) lease(name, id string) { m.write(m.state+"/networks/"+name, id+"\r\neth0") }

func (m *machine) beforeBoot(name string) {
	m.must(os.Chtimes(m.state+"/networks/"+name, time.Time{}, bootTime().Add(-time.Hour)))
}

// sweepAfter sweeps as if that long had passed since the last time.
func (m *machine) sweepAfter(r *Reclaimer, passed time.Duration) error {
	for key, since := range r.missing {
		r.missing[key] = since.Add(-passed)
	}
	layout, err := locateNetworks(m.Context(), m, &r.versions)
	m.must(err)
	return r.sweep(m.Context(), layout)
}

func (m *machine) wantLeases(want string) {
	m.Helper()
	entries, err := os.ReadDir(m.state + "/networks/pods")
	m.must(err)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name())
	}
	if strings.Join(got, " ") != want {
		m.Fatalf("the leases are %q, want %q; the calls were:\n%s", got, want, m.calls())
	}
}

func TestOnlyWhatIsMissingForLongerThanAStartIsReclaimed(t *testing.T) {
	m := newMachine(t)
	r := m.reclaimer()
	stopped, slow, recorded, bare := sandboxID("a"), sandboxID("b"), sandboxID("c"), sandboxID("d")
	m.sandboxes = []*rt.PodSandbox{{Id: stopped, State: rt.PodSandboxState_SANDBOX_NOTREADY}}
	m.add(podsNetwork, recorded, "uid")
	for name, id := range map[string]string{"10.0.0.1": stopped, "10.0.0.2": slow, "10.0.0.3": recorded, "10.0.0.4": bare, "fd00::4": bare} {
		m.lease("pods/"+name, id)
	}
	m.must(errors.Join(m.sweepAfter(r, 0), m.sweepAfter(r, time.Hour)))
	m.wantLeases("10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4 fd00::4")

	m.sandboxes = append(m.sandboxes, &rt.PodSandbox{Id: slow})
	m.lease("pods/10.0.0.5", sandboxID("e"))
	m.must(m.sweepAfter(r, time.Hour))
	m.wantLeases("10.0.0.1 10.0.0.2 10.0.0.5")
	if records, _ := os.ReadDir(m.state + "/results"); len(records) != 0 || !strings.Contains(m.calls(), "wire DEL "+recorded+" /netns/c") {
		t.Errorf("%d records are left after the calls:\n%s", len(records), m.calls())
	}
}

func TestLeasesFromBeforeTheBootNeedOneList(t *testing.T) {
	m := newMachine(t)
	m.sandboxes = []*rt.PodSandbox{{Id: sandboxID("a")}}
	m.lease("pods/10.0.0.1", sandboxID("a"))
	m.lease("pods/10.0.0.2", sandboxID("b"))
	m.write(m.state+"/networks/pods/10.0.0.3", "")
	m.write(m.state+"/networks/pods/lock", "")
	for _, name := range []string{"10.0.0.1", "10.0.0.2", "10.0.0.3", "lock"} {
		m.beforeBoot("pods/" + name)
	}
	m.listFailure = errors.New("away")
	if err := m.sweepAfter(m.reclaimer(), 0); !errors.Is(err, m.listFailure) {
		t.Errorf("got %v", err)
	}
	m.wantLeases("10.0.0.1 10.0.0.2 10.0.0.3 lock")
	m.listFailure = nil
	m.must(m.sweepAfter(m.reclaimer(), 0))
	m.wantLeases("10.0.0.1 lock")
}

func TestWhatIsNotTheRuntimesIsNeverTouched(t *testing.T) {
	m := newMachine(t)
	r := m.reclaimer()
	m.add(podsNetwork, sandboxID("a"), "") // Podman, on the pods' network
	m.lease("pods/10.0.0.1", sandboxID("a"))
	m.lease("pods/10.0.0.2", "default-"+sandboxID("b")) // nerdctl
	m.add(strings.Replace(podsNetwork, "pods", "other", 1), sandboxID("c"), "uid")
	m.lease("other/10.0.0.3", sandboxID("c"))
	m.must(errors.Join(m.sweepAfter(r, 0), m.sweepAfter(r, 9*time.Hour)))

	m.loaded = strings.Replace(podsNetwork, "{", `{"disableGC": true, `, 1)
	m.lease("pods/10.0.0.4", sandboxID("d"))
	m.must(errors.Join(m.sweepAfter(r, 0), m.sweepAfter(r, 9*time.Hour)))
	if strings.Contains(m.calls(), "DEL") {
		t.Errorf("the calls were:\n%s", m.calls())
	}
}

func TestAnAddressStaysTakenUntilItsDELSucceeds(t *testing.T) {
	m := newMachine(t)
	r := m.reclaimer()
	m.add(podsNetwork, sandboxID("a"), "uid")
	m.lease("pods/10.0.0.1", sandboxID("a"))
	m.write(m.state+"/fail-DEL", "")
	m.must(m.sweepAfter(r, 0))
	if err := m.sweepAfter(r, 2*time.Hour); err == nil || strings.Contains(m.calls(), "host-local") {
		t.Errorf("got %v after the calls:\n%s", err, m.calls())
	}
	m.must(errors.Join(os.Remove(m.state+"/fail-DEL"), m.sweepAfter(r, 0)))
	m.wantLeases("")
}
