package addons

import (
	_ "embed"
	"slices"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

var (
	//go:embed testdata/sidecar.yaml
	sidecarPod string
	//go:embed testdata/haproxy.cfg
	haproxyConfig string
)

func TestASidecarSeesThePodsTrafficAndProbes(t *testing.T) {
	shared := begin(t)
	shared.push("addons/netfilter:1", registry.Config{}, shared.netfilter())
	shared.push("addons/haproxy:1", registry.Config{Entrypoint: []string{"haproxy", "-W", "-db", "-f", "/haproxy.cfg"}},
		shared.debian("haproxy", "liblua5.3-0", "libopentracing1", "libopentracing-c-wrapper0"), registry.Layer{"haproxy.cfg": {Text: haproxyConfig}})
	server := shared.serve("server", node2)
	service := shared.expose(server)

	for _, c := range []struct {
		name, mode  string
		annotations map[string]string
		// sees is the address that the sidecar gets for a connection to the Service.
		sees string
	}{
		{"iptables", "iptables", nil, service},
		{"nftables", "nftables", nil, service},
		{"ebpf-host", "ebpf-host", nil, service},
		{"ebpf with the annotation", "ebpf", map[string]string{"keelson/socket-hook": "false"}, service},
		{"ebpf without it", "ebpf", nil, server.Status.PodIP + ":8080"},
	} {
		t.Run(c.name, func(t *testing.T) {
			f := begin(t)
			f.StopAgent(node1, syscall.SIGTERM)
			f.Must(node1.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, ProxyConfig: "mode: " + c.mode}))
			f.logOnFailure("meshed")
			pod := f.podOf(sidecarPod, node1)
			pod.Annotations = c.annotations
			pod = f.Start(pod)
			own := pod.Status.PodIP + ":8080"

			// The pod's own Service is newer than the agent, so this mode's rules are in place once it answers on this node.
			inbound := f.expose(pod)
			f.Eventually("the node to reach the pod's Service", func() error {
				_, err := node1.Run(f.Ctx, "curl", "--fail", "--max-time", "10", inbound)
				return err
			})
			f.Eventually("another node's pod to reach it", shared.Prints(server, "timeout 10 wget -qO- http://"+inbound+"/index.html", pod.Name))
			f.awaitAnswer(pod, service, server.Name)
			f.awaitProxied("outbound "+c.sees+"/", "inbound "+own+"/index.html", "inbound "+own+"/ready", "inbound "+own+"/alive")

			f.Must(node1.Kill(f.Ctx))
			f.Must(node1.Start(f.Ctx, node1.Agent()))
			f.Settle(node1)
			f.awaitAnswer(pod, service+"/index.html", server.Name)
			f.awaitProxied("outbound " + c.sees + "/index.html")
			f.AssertUndisturbed(pod)
		})
	}
}

// awaitProxied waits until the sidecar has logged that it passed on each of these requests, and got a good answer.
func (f fixture) awaitProxied(requests ...string) {
	f.Helper()
	for _, request := range requests {
		f.Eventually("the sidecar to log "+request, func() error {
			lines := labtest.Lines(f.Logs("meshed", v1.PodLogOptions{Container: "proxy"}))
			slices.Sort(lines)
			lines = slices.Compact(lines)
			return labtest.Want(slices.Contains(lines, request+" 200"), "it has %q", lines)
		})
	}
}
