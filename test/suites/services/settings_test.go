package services

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// The node starts with the hooks that auto used to install.
func TestAutoLeavesAPodsConnectionsAsTheyAre(t *testing.T) {
	f, node := begin(t), modeNodes()[slices.Index(modes(), "ebpf")]
	f.Cleanup(func() { f.restartIn(node, "ebpf") })
	s, load := f.underSteadyLoad(node)

	f.Must(node.Stop(f.Ctx))
	f.Must(node.Start(f.Ctx, agentIn("auto")))
	f.awaitMode(node, "nftables")
	load.assertUnbroken("after the hooks have gone")
	f.eventually("packets to leave the pod for the cluster IP", func() error {
		return labtest.Want(f.flows(node, load.Pods[0], s.clusterIP) > 0, "it has no such flow")
	})
}

func TestAChangedConfigurationFileTakesEffect(t *testing.T) {
	f, node := begin(t), modeNodes()[slices.Index(modes(), "iptables")]
	f.Cleanup(func() { f.restartIn(node, "iptables") })
	_, load := f.underSteadyLoad(node)
	pids := node.PIDs()
	text, err := node.ReadFile(f.Ctx, lab.ProxyConfigFile)
	f.Must(err)

	f.Must(node.WriteFile(f.Ctx, lab.ProxyConfigFile, strings.Replace(text, "mode: iptables", "mode: nftables", 1), 0o644))
	f.awaitMode(node, "nftables")
	load.assertUnbroken("after the change")
	f.Must(labtest.Want(slices.Equal(node.PIDs(), pids), "the kubelet half was restarted"))
}

func TestARuleWriteThatKeepsFailingIsVisible(t *testing.T) {
	f, node := begin(t), modeNodes()[slices.Index(modes(), "iptables")]
	backends := f.startBackends(stockNode)
	// The node's /etc is its own.
	const link, cause = "/etc/alternatives/iptables-restore", "the firewall is locked"
	usual := strings.TrimSpace(f.on(node, "readlink", link))
	f.Must(node.WriteFile(f.Ctx, "/opt/refuse", "#!/bin/sh\necho "+cause+"\nexit 1\n", 0o755))
	before := len(labtest.AgentLog(node))
	f.on(node, "ln", "-sf", "/opt/refuse", link)
	f.Cleanup(func() { f.on(node, "ln", "-sf", usual, link) })
	s := f.expose(backends...)
	metricsHave := func(line string) func() error {
		return func() error {
			text, err := fetch(&node.Host, "http://127.0.0.1:10249/metrics", http.StatusOK)
			return errors.Join(err, labtest.Want(strings.Contains(text, line+"\n"), "they lack %s", line))
		}
	}

	f.eventually("a metric", metricsHave(`keelson_failing_writes{kind="Service rules",target="kernel"} 1`))
	f.eventually("`why` to name the write, after several tries", func() error {
		text := f.on(node, keelson, "why", "-n", namespace, "service/"+s.name)
		_, rest, _ := strings.Cut(text, "a write to the kernel has failed ")
		return labtest.Want(strings.Contains(text, cause) && rest != "" && !strings.HasPrefix(rest, "2 ") && !strings.HasPrefix(rest, "3 "), "it says %s", text)
	})
	lines := strings.Count(labtest.AgentLog(node)[before:], `write="Service rules"`)
	f.Must(labtest.Want(lines == 1, "the log has it %d times", lines))

	f.on(node, "ln", "-sf", usual, link)
	f.awaitServed(s, node, backends...)
	f.eventually("the metric to fall", metricsHave(`keelson_failing_writes{kind="Service rules",target="kernel"} 0`))
}
