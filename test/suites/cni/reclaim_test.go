package cni

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// smallNetwork has the addresses .200 to .203 of the node's range. It returns the part that they share.
func smallNetwork(f *labtest.Fixture, node *lab.Node, name, plugin string) (prefix string) {
	f.Helper()
	prefix = strings.TrimSuffix(node.PodCIDR, "0/24")
	replace(f, node, labConfig, fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [{"type": %q, "bridge": "cni0", "isDefaultGateway": true,
		"ipam": {"type": "host-local", "subnet": %q, "rangeStart": "%[4]s200", "rangeEnd": "%[4]s203"}}]}`, name, plugin, node.PodCIDR, prefix))
	runtime, disconnect := f.Runtime(node)
	defer disconnect()
	f.Eventually("the runtime to load the network", func() error {
		status, err := runtime.Status(f.Ctx, &rt.StatusRequest{Verbose: true})
		return labtest.Want(strings.Contains(status.GetInfo()["cniconfig"], `"Name":"`+name+`"`), "it has not (error: %v)", err)
	})
	return prefix
}

func lease(f *labtest.Fixture, node *lab.Node, path, id string) {
	f.Helper()
	f.Must(node.WriteFile(f.Ctx, path, id+"\r\neth0", 0o600))
}

func TestPodsStartAgainWhenTheRangeIsLeakedFull(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[0]
	const leases = "/var/lib/cni/networks/leaky/"
	prefix := smallNetwork(f, node, "leaky", "bridge")
	living := f.Start(labtest.NewPod("living", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.StopAgent(node, syscall.SIGKILL)
	var free []string
	for n := 200; n <= 203; n++ {
		if ip := fmt.Sprint(prefix, n); ip != living.Status.PodIP {
			free = append(free, ip)
		}
	}
	lease(f, node, leases+free[0], "default-"+strings.Repeat("a", 64)) // as nerdctl's are
	lease(f, node, leases+free[1], strings.Repeat("b", 64))
	lease(f, node, leases+free[2], strings.Repeat("c", 64))
	stuck := f.Create(labtest.NewPod("stuck", node, v1.Container{Name: "app", Image: lab.Pause}))
	f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, Config: "runtimeRequestTimeout: 6s"}))

	f.AwaitEvent(stuck.Name, "FailedCreatePodSandBox", "no IP addresses available")
	if ip := f.Await(stuck.Name, "is Ready", labtest.IsReady).Status.PodIP; ip != free[1] && ip != free[2] {
		t.Errorf("the pod has %s, want one of the leaked %s", ip, free[1:])
	}
	f.On(node, "ls "+leases+living.Status.PodIP+" "+leases+free[0])
	f.AssertUndisturbed(living)
}

// slowBridge has taken its address by the time that it waits.
const slowBridge = `#!/bin/sh
result=$(/usr/lib/cni/bridge)
status=$?
while [ "$CNI_COMMAND" = ADD ] && [ -e /run/hold ]; do sleep 0.2; done
echo "$result"
exit $status
`

func TestASandboxWhoseADDIsSlowKeepsItsAddress(t *testing.T) {
	f, node := labtest.Begin(t, cluster), cluster.Nodes[1]
	const leases, settings = "/var/lib/cni/networks/slow/", "/etc/containerd/config.toml"
	f.StopAgent(node, syscall.SIGTERM)
	f.Must(node.WriteFile(f.Ctx, "/opt/cni/bin/slow-bridge", slowBridge, 0o755))
	replace(f, node, settings, strings.Replace(f.On(node, "cat "+settings), `"/usr/lib/cni"`, `"/usr/lib/cni", "/opt/cni/bin"`, 1)+"\n")
	f.Must(node.RestartRuntime(f.Ctx))
	prefix := smallNetwork(f, node, "slow", "slow-bridge")
	f.On(node, "touch /run/hold")
	f.Cleanup(func() { f.On(node, "rm -f /run/hold") })

	// The test makes the call, so that the agent can start, and look for leaks, in the middle of it.
	runtime, disconnect := f.Runtime(node)
	defer disconnect()
	var sandbox *rt.RunPodSandboxResponse
	started := make(chan error, 1)
	go func() {
		var err error
		sandbox, err = runtime.RunPodSandbox(f.Ctx, &rt.RunPodSandboxRequest{Config: &rt.PodSandboxConfig{
			Metadata: &rt.PodSandboxMetadata{Name: "slow", Namespace: f.NS, Uid: f.NS},
			Linux:    &rt.LinuxPodSandboxConfig{SecurityContext: &rt.LinuxSandboxSecurityContext{NamespaceOptions: &rt.NamespaceOption{}}},
		}})
		started <- err
	}()
	var holder string
	f.Eventually("the slow sandbox's lease", func() error {
		if len(started) > 0 {
			t.Fatalf("RunPodSandbox ended early: %v", <-started)
		}
		holder, _ = node.ReadFile(f.Ctx, leases+prefix+"200")
		return labtest.Want(holder != "", "there is none")
	})
	// A lease from before the boot goes at the first look, which shows that there has been one.
	old := strings.Repeat("d", 64)
	lease(f, node, leases+prefix+"203", old)
	f.On(node, "touch -d 2001-01-01 "+leases+prefix+"203")
	f.StartAgent(node)
	f.Eventually("the old lease to be reclaimed", func() error {
		return labtest.Want(strings.Contains(labtest.AgentLog(node), old[:12]), "the log does not name it")
	})
	if left := f.On(node, "cd "+leases+"; ls "+prefix+"*"); left != prefix+"200" {
		t.Fatalf("the leases are %q, want the slow sandbox's alone", left)
	}

	f.StopAgent(node, syscall.SIGTERM) // it would remove a sandbox that belongs to no pod
	f.On(node, "rm /run/hold")
	f.Must(<-started)
	status, err := runtime.PodSandboxStatus(f.Ctx, &rt.PodSandboxStatusRequest{PodSandboxId: sandbox.GetPodSandboxId()})
	f.Must(err)
	if ip := status.GetStatus().GetNetwork().GetIp(); ip != prefix+"200" || !strings.HasPrefix(f.On(node, "cat "+leases+ip), sandbox.GetPodSandboxId()) {
		t.Errorf("the sandbox has %s, want it to hold the lease of %s200", ip, prefix)
	}
	_, err = runtime.RemovePodSandbox(f.Ctx, &rt.RemovePodSandboxRequest{PodSandboxId: sandbox.GetPodSandboxId()})
	f.Must(err)
}
