package cluster

import (
	"context"
	"errors"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestBadInputEndsTheProgramAndNamesTheCause(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"
	for name, c := range map[string]struct {
		flag  string
		names []string
	}{
		"an unknown flag":          {"--no-such-flag", []string{"unknown flag", "--no-such-flag"}},
		"a malformed config":       {"--config=" + b.put("syntax.yaml", header+"maxPods: @\n"), []string{"syntax.yaml", "line 3"}},
		"a mistyped config field":  {"--config=" + b.put("type.yaml", header+"maxPods: many\n"), []string{"type.yaml", "maxPods"}},
		"a missing kubeconfig":     {"--kubeconfig=" + b.dir + "/absent.conf", []string{"absent.conf", "no such file"}},
		"a folder as a kubeconfig": {"--kubeconfig=" + b.dir, []string{b.dir, "not a regular file"}},
		"a malformed kubeconfig":   {"--kubeconfig=" + b.put("broken.conf", "kind: Config\nclusters: @\n"), []string{"broken.conf", "line 2"}},
	} {
		// With no runtime, a program that wrongly carried on would wait, and leave the node's pods alone.
		ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
		out, err := node1.Command(ctx, keelson, "--container-runtime-endpoint=unix://"+b.dir+"/none.sock",
			"--root-dir="+b.dir+"/root", "--cert-dir="+b.dir+"/pki", c.flag).CombinedOutput()
		cancel()
		if exit, exited := errors.AsType[*exec.ExitError](err); !exited || exit.ExitCode() != 1 {
			t.Fatalf("%s: got %v, want exit code 1; it printed: %s", name, err, out)
		}
		for _, text := range c.names {
			if !strings.Contains(string(out), text) {
				t.Errorf("%s: the message does not name %q: %s", name, text, out)
			}
		}
	}
}

// awaitedOnce starts the stopped agent while something is missing, and checks
// that it says so once, and gets to work after supply.
func (f *fixture) awaitedOnce(node *lab.Node, line string, supply func(), flags ...string) {
	f.Helper()
	start := len(labtest.AgentLog(node))
	saidOnce := func() error {
		count := strings.Count(labtest.AgentLog(node)[start:], line)
		return labtest.Want(count == 1 && len(node.PIDs()) == 1, "the log has %q %d times, and %d agents run", line, count, len(node.PIDs()))
	}
	f.StartAgent(node, flags...)
	f.Eventually("the agent to say what it waits for", saidOnce)
	f.Throughout(2*time.Second, saidOnce)
	supply()
	f.Settle(node)
	f.Must(saidOnce())
}

func TestMissingRuntimeIsWaitedFor(t *testing.T) {
	f := serial(t)
	socket := "/run/" + f.NS + ".sock"
	f.StopAgent(node2, syscall.SIGTERM)
	f.awaitedOnce(node2, "Waiting for the container runtime", func() { f.On(node2, "ln -s "+lab.RuntimeSocket+" "+socket) },
		"--container-runtime-endpoint=unix://"+socket)
}

func TestMissingAPIServerIsWaitedFor(t *testing.T) {
	f := serial(t)
	pod := f.Start(labtest.NewPod("bystander", node2, labtest.Shell("app", labtest.Idle)))
	route := "unreachable " + cluster.Hub.IP + "/32"
	f.StopAgent(node2, syscall.SIGTERM)
	f.On(node2, "ip route add "+route)
	mend := func() { f.On(node2, "ip route del "+route+" 2>/dev/null; true") }
	f.Cleanup(mend)

	f.awaitedOnce(node2, "Waiting for the API server", mend)
	f.AssertUndisturbed(pod)
	f.Must(f.RunsOnly(node2, pod))
}
