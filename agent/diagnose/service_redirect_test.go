package diagnose

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/pod"
	"keelson/cri"
	"keelson/internal/netns"
	"keelson/network/proxy/service"
)

// newNamespace returns the path of a network namespace without links, in which a script has run.
func newNamespace(t *testing.T, script string) string {
	holder := exec.CommandContext(t.Context(), "sleep", "600")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if err := holder.Start(); errors.Is(err, os.ErrPermission) {
		t.Skipf("needs root, for a network namespace: %v", err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = holder.Wait() })
	path := fmt.Sprintf("/proc/%d/ns/net", holder.Process.Pid)
	if err := netns.Do(path, exec.CommandContext(t.Context(), "sh", "-ec", script).Run); err != nil {
		t.Fatalf("%s: %v", script, err)
	}
	return path
}

func TestAPodThatRedirectsItsConnectionsIsNoClient(t *testing.T) {
	for _, program := range []string{"iptables-nft", "iptables-legacy"} {
		t.Run(program, func(t *testing.T) {
			if _, err := exec.LookPath(program); err != nil {
				t.Skip(err)
			}
			paths := map[string]string{
				"meshed": newNamespace(t, program+" -w -t nat -A OUTPUT -p tcp -j REDIRECT --to-ports 15001"),
				"plain":  newNamespace(t, program+" -w -A OUTPUT -p udp -j DROP"),
			}
			f := serviceFacts{Snapshot: service.Snapshot{Frontends: []service.Frontend{{
				Address:  service.Address{IP: netip.MustParseAddr("10.96.0.5"), Port: 80, Protocol: service.TCP},
				Backends: []service.Backend{{IP: netip.MustParseAddr("10.244.1.7"), Port: 80}},
			}}}}
			for names, want := range map[string]string{
				"meshed plain": "pod /plain, 2 tried",
				"meshed":       "0 tried, no pod was found to try it from: pod /meshed has nat rules of its own",
				"lost":         "0 tried, no pod was found to try it from: the network of pod /lost cannot be examined",
				"":             "0 tried, this node has no running pod",
			} {
				var pods []pod.Diagnostics
				for name := range strings.FieldsSeq(names) {
					d := pod.Diagnostics{Pod: &v1.Pod{Status: v1.PodStatus{PodIPs: []v1.PodIP{{IP: "10.244.1.9"}}}}}
					d.Pod.Name, d.Runtime.Sandboxes = name, []*cri.Sandbox{{ID: name, Ready: true}}
					pods = append(pods, d)
				}
				c := Sources{
					Diagnostics: func() []pod.Diagnostics { return pods },
					PodNetwork:  PodNetwork{Namespace: func(_ context.Context, id string) (string, error) { return paths[id], nil }},
				}.tryFromPod(t.Context(), f)
				if got := fmt.Sprintf("%s, %d tried, %s", c.name, len(c.dials), c.whyUntried()); !strings.Contains(got, want) {
					t.Errorf("with pods %q: got %q, want %q", names, got, want)
				}
			}
		})
	}
}
