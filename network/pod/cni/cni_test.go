package cni

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
)

// A machine is a runtime with CNI folders of its own.
type machine struct {
	*testing.T
	conf, bin, state string
	loaded           string
	sandboxes        []*rt.PodSandbox
	listFailure      error
	statusCalls      int
	crio             *crio.Config
}

// script is a plugin that notes its calls, and fails a command for which it finds a file.
// As host-local, it releases leases.
const script = `#!/bin/sh
cat >/dev/null
echo "${0##*/} $CNI_COMMAND $CNI_CONTAINERID $CNI_NETNS" >>STATE/calls
if [ -e STATE/fail-$CNI_COMMAND ]; then echo '{"code": 50, "msg": "out of order"}'; exit 1; fi
case ${0##*/}-$CNI_COMMAND in
*-VERSION) echo '{"cniVersion": "1.0.0", "supportedVersions": ["1.0.0", "1.1.0"]}' ;;
*-ADD) echo '{"cniVersion": "1.0.0"}' ;;
host-local-DEL) grep -rl "^$CNI_CONTAINERID" STATE/networks | xargs rm -f ;;
esac
`

const podsNetwork = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "wire"}]}`

func newMachine(t *testing.T) *machine {
	m := &machine{T: t, conf: t.TempDir(), bin: t.TempDir(), state: t.TempDir(), loaded: podsNetwork}
	for _, name := range []string{"wire", "host-local"} {
		m.write(m.bin+"/"+name, strings.ReplaceAll(script, "STATE", m.state))
	}
	return m
}

func (m *machine) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

func (m *machine) write(path, text string) {
	m.Helper()
	m.must(errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o755)))
}

func (m *machine) calls() string {
	text, _ := os.ReadFile(m.state + "/calls")
	return string(text)
}

func (m *machine) Status(context.Context, *rt.StatusRequest, ...grpc.CallOption) (*rt.StatusResponse, error) {
	m.statusCalls++
	if m.crio != nil {
		return &rt.StatusResponse{}, nil
	}
	report := fmt.Sprintf(`{"PluginDirs": [%q], "PluginConfDir": %q, "PluginMaxConfNum": 1,
		"Networks": [{"Config": {"Source": %q, "Plugins": [{"Source": "{\"type\": \"wire\"}"}]}}]}`, m.bin, m.conf, m.loaded)
	return &rt.StatusResponse{Info: map[string]string{"cniconfig": report}}, nil
}

func (m *machine) CRIO(context.Context) *crio.Config { return m.crio }

func (m *machine) ListPodSandbox(_ context.Context, in *rt.ListPodSandboxRequest, _ ...grpc.CallOption) (*rt.ListPodSandboxResponse, error) {
	if in.Filter != nil {
		m.Errorf("the list is filtered by %v", in.Filter)
	}
	return &rt.ListPodSandboxResponse{Items: m.sandboxes}, m.listFailure
}

// add attaches a container through libcni, as a runtime does. Only CRI gives a UID.
func (m *machine) add(config, id, uid string) {
	m.Helper()
	network, err := libcni.NetworkConfFromBytes([]byte(config))
	m.must(err)
	_, err = Layout{BinDirs: []string{m.bin}}.plugins(m.state).AddNetworkList(m.Context(), network, &libcni.RuntimeConf{
		ContainerID: id, IfName: "eth0", NetNS: "/netns/" + id[:1],
		Args: [][2]string{{"K8S_POD_INFRA_CONTAINER_ID", id}, {"K8S_POD_UID", uid}},
	})
	m.must(err)
}

func sandboxID(digit string) string { return strings.Repeat(digit, 64) }

func TestADiagnosisNamesTheFault(t *testing.T) {
	list := func(version, plugin string) string {
		return fmt.Sprintf(`{"cniVersion": %q, "name": "pods", "plugins": [%s]}`, version, plugin)
	}
	for name, c := range map[string]struct{ file, text, want string }{
		"no file":          {"README", "", "has no *.conf"},
		"a stray comma":    {"a.conflist", "{\r\n\"name\": \"x\",\r\n}\r\n", "a.conflist, line 3: invalid character '}'"},
		"an empty file":    {"a.conflist", "", "a.conflist, line 1: unexpected end"},
		"a BOM":            {"a.conflist", "\ufeff" + podsNetwork, "byte order mark"},
		"a misnamed list":  {"a.conf", podsNetwork, "must be named *.conflist"},
		"a missing plugin": {"a.conflist", list("1.0.0", `{"type": "absent"}`), `a.conflist: the plugin binary "absent" is not in /`},
		"a missing IPAM":   {"a.conf", `{"cniVersion": "1.0.0", "name": "x", "type": "wire", "ipam": {"type": "dhcp"}}`, `"dhcp" is not in`},
		"an old version":   {"a.conflist", list("0.3.1", `{"type": "wire"}`), "wire does not speak cniVersion 0.3.1, only 1.0.0, 1.1.0"},
		"a bad STATUS":     {"a.conflist", list("1.1.0", `{"type": "wire"}`), "STATUS: plugin wire: out of order"},
		"nothing":          {"a.conflist", podsNetwork, ""},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.write(m.state+"/fail-STATUS", "")
			m.write(m.conf+"/"+c.file, c.text)
			if c.file != "README" {
				m.write(m.conf+"/unused.conflist", "broken")
			}
			layout, err := Locate(t.Context(), m)
			if faults := layout.Diagnose(t.Context()); err != nil || len(faults) != min(len(c.want), 1) || !strings.Contains(strings.Join(faults, ""), c.want) {
				t.Errorf("got %q and %v, want %q alone", faults, err, c.want)
			}
		})
	}
}

func TestAssumedFoldersAreSaidToBe(t *testing.T) {
	layout, err := parseLayout("")
	layout.ConfDir = t.TempDir()
	if faults := layout.Diagnose(t.Context()); err != nil || len(faults) != 2 || !strings.Contains(faults[1], "usual") {
		t.Errorf("got %q and %v", faults, err)
	}
}

func TestADiagnosisIsRepeatedOnlyAfterAChange(t *testing.T) {
	m := newMachine(t)
	m.write(m.conf+"/a.conflist", strings.Replace(podsNetwork, "wire", "late", 1))
	e := Explainer{Runtime: m}
	e.Explain(t.Context(), "not ready")
	if faults := e.Explain(t.Context(), "not ready"); len(faults) != 1 || m.statusCalls != 1 {
		t.Errorf("got %q after %d diagnoses, want a fault after one", faults, m.statusCalls)
	}
	m.must(os.Rename(m.bin+"/wire", m.bin+"/late"))
	if faults := e.Explain(t.Context(), "not ready"); len(faults) != 0 {
		t.Errorf("with the plugin installed, got %q", faults)
	}
}

func TestCheckTellsAFaultFromACheckThatCannotRun(t *testing.T) {
	m := newMachine(t)
	m.add(podsNetwork, sandboxID("a"), "uid")
	m.add(strings.Replace(podsNetwork, "1.0.0", "0.3.1", 1), sandboxID("b"), "uid")
	m.must(check(t.Context(), m, m.state, sandboxID("a")))
	for _, id := range []string{sandboxID("b"), sandboxID("c"), ""} {
		if err := check(t.Context(), m, m.state, id); !errors.Is(err, ErrUnchecked) {
			t.Errorf("sandbox %q: got %v, want it unchecked", id, err)
		}
	}
	m.write(m.state+"/fail-CHECK", "")
	if err := check(t.Context(), m, m.state, sandboxID("a")); errors.Is(err, ErrUnchecked) || !strings.Contains(fmt.Sprint(err), "out of order") {
		t.Errorf("got %v, want the plugin's complaint", err)
	}
	if strings.Contains(m.calls(), "DEL") {
		t.Errorf("the calls were:\n%s", m.calls())
	}
}

func TestACrashingPluginIsNoFaultAndUnusedBandwidthIsNotChecked(t *testing.T) {
	m := newMachine(t)
	m.write(m.bin+"/bandwidth", strings.ReplaceAll(script, "STATE", m.state))
	m.add(strings.Replace(podsNetwork, "}]", `}, {"type": "bandwidth"}]`, 1), sandboxID("a"), "uid")
	m.add(strings.Replace(podsNetwork, "}]", `}, {"type": "bandwidth", "egressRate": 9}]`, 1), sandboxID("b"), "uid")
	m.write(m.bin+"/bandwidth", "#!/bin/sh\necho panic >&2; exit 2\n")
	m.must(check(t.Context(), m, m.state, sandboxID("a")))
	if err := check(t.Context(), m, m.state, sandboxID("b")); !errors.Is(err, ErrUnchecked) || !strings.Contains(err.Error(), "panic") {
		t.Errorf("got %v, want it unchecked, with the plugin's words", err)
	}
}

func TestAPluginThatHangsIsEndedWithItsDelegate(t *testing.T) {
	m := newMachine(t)
	ctx, cancel := context.WithCancel(t.Context())
	m.must(syscall.Mkfifo(m.state+"/started", 0o600))
	m.write(m.bin+"/stuck", "#!/bin/sh\nsleep 1000 >"+m.state+"/started &\nwait\n")
	ended := make(chan error)
	go func() {
		_, err := new(runner).ExecPlugin(ctx, m.bin+"/stuck", nil, os.Environ())
		ended <- err
	}()
	delegate, err := os.Open(m.state + "/started")
	m.must(err)
	cancel()
	_, err = io.ReadAll(delegate) // returns once the delegate has gone
	m.must(errors.Join(err, delegate.Close()))
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
