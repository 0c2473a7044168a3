// Package addons runs other projects' programs, unmodified, as add-ons of two Keelson nodes. Each test changes
// the nodes, so they run one at a time.
package addons

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

// Set once, before any test runs.
var (
	cluster      *lab.Cluster
	node1, node2 *lab.Node
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "addons", Nodes: []lab.Agent{{Kind: lab.Keelson}, {Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster, node1, node2 = c, c.Nodes[0], c.Nodes[1]
		return nil
	})
}

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) fixture { return fixture{labtest.Begin(t, cluster)} }

// debian returns a layer of Debian's packages.
func (f fixture) debian(packages ...string) registry.Layer {
	f.Helper()
	layer, err := images.Debian(f.Ctx, cluster.Cache, packages...)
	f.Must(err)
	return layer
}

// netfilter returns a layer with iptables, ipset and ip.
func (f fixture) netfilter() registry.Layer {
	f.Helper()
	layer := f.debian("ipset", "libipset13", "iptables", "libxtables12", "iproute2", "netbase")
	for _, name := range []string{"iptables", "iptables-save", "iptables-restore", "ip6tables", "ip6tables-save", "ip6tables-restore"} {
		layer["usr/sbin/"+name] = registry.File{Link: "xtables-nft-multi"} // as update-alternatives would
	}
	return layer
}

func (f fixture) push(name string, config registry.Config, layers ...registry.Layer) {
	f.Helper()
	_, err := cluster.PushImage(name, config, layers...)
	f.Must(err)
}

// podOf returns the pod of a manifest, bound to a node.
func (f fixture) podOf(manifest string, node *lab.Node) *v1.Pod {
	f.Helper()
	pod := &v1.Pod{}
	f.Must(yaml.UnmarshalStrict([]byte(manifest), pod))
	pod.Spec.NodeName = node.Name
	return pod
}

// logOnFailure prints the end of the logs of the containers that kubectl's arguments select, if the test fails.
func (f fixture) logOnFailure(args ...string) {
	f.Cleanup(func() {
		if f.Failed() {
			text, err := cluster.Kubectl(f.Ctx, append([]string{"logs", "--namespace=" + f.NS, "--all-containers", "--prefix", "--tail=30"}, args...)...)
			f.Logf("the logs of %s (error: %v):\n%s", strings.Join(args, " "), err, text)
		}
	})
}

// serve starts a pod whose port 8080 answers with its name, and at /cgi-bin/client with the caller's address.
func (f fixture) serve(name string, node *lab.Node) *v1.Pod {
	f.Helper()
	pod := labtest.NewPod(name, node, labtest.Shell("app", `cd /var/www && hostname >index.html && mkdir cgi-bin
printf '#!/bin/sh\necho\necho $REMOTE_ADDR\n' >cgi-bin/client && chmod +x cgi-bin/client
httpd -p 0.0.0.0:8080; `+labtest.Idle))
	pod.Labels = map[string]string{"app": name}
	return f.Start(pod)
}

// expose gives a pod's port 8080 a Service, and returns its address.
func (f fixture) expose(pod *v1.Pod) string {
	f.Helper()
	return f.Kubectl("expose", "pod", pod.Name, "--port=80", "--target-port=8080", "-o=jsonpath={.spec.clusterIP}") + ":80"
}

// awaitAnswer waits until a pod gets this answer from a URL without its scheme.
func (f fixture) awaitAnswer(from *v1.Pod, url, want string) {
	f.Helper()
	f.Eventually(fmt.Sprintf("an answer from %s to pod %s", url, from.Name), f.Prints(from, "timeout 10 wget -qO- http://"+url, want))
}
