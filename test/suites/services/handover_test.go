package services

import (
	"slices"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/traffic"
)

// underSteadyLoad gives a node traffic for a Service with one backend there and one elsewhere.
func (f *fixture) underSteadyLoad(node *lab.Node) (service, load) {
	f.Helper()
	backends := f.startBackends(node, stockNode)
	s := f.expose(backends...)
	f.awaitServed(s, node, backends...)
	return s, f.startSteadyLoad(s, node)
}

func TestRestartAndKillFailNoRequest(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.restoreAfterFailure(node, mode)
		_, load := f.underSteadyLoad(node)

		f.Must(node.Stop(f.Ctx))
		load.assertUnbroken("while Keelson is stopped")
		f.restartIn(node, mode)
		load.assertUnbroken("after a restart")

		f.Must(node.Kill(f.Ctx))
		load.assertUnbroken("after SIGKILL")
		f.restartIn(node, mode)
		load.assertUnbroken("after a start that follows SIGKILL")
	})
}

// Each node goes to the next mode and back, which makes all six changes.
func TestChangeOfModeFailsNoRequestAndLeavesNoRules(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		f.restoreAfterFailure(node, mode)
		_, load := f.underSteadyLoad(node)
		next := modes()[(slices.Index(modes(), mode)+1)%len(modes())]

		f.restartIn(node, next)
		load.assertUnbroken("from " + mode + " to " + next)
		f.restartIn(node, mode)
		load.assertUnbroken("from " + next + " to " + mode)
	})
}

func TestTakeoverFromKubeProxyFailsNoRequestAndLeavesNoRules(t *testing.T) {
	for _, stockMode := range []string{"iptables", "nftables"} {
		t.Run("stock-"+stockMode, func(t *testing.T) {
			inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
				f.restoreAfterFailure(node, mode)
				f.Must(node.Stop(f.Ctx))
				f.on(node, keelson, "cleanup")
				f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, ProxyConfig: "mode: " + stockMode}))
				f.Must(node.StartDaemon(f.Ctx, "kube-proxy", "kube-proxy", "--config", lab.ProxyConfigFile, "--hostname-override", node.Name))
				s, load := f.underSteadyLoad(node)
				f.eventually("kube-proxy's rules alone", f.hasOnly(node, footprintOf("stock "+stockMode)...))

				f.restartIn(node, mode) // stops kube-proxy too
				load.assertUnbroken("after the takeover")

				// Only rules that Keelson keeps can follow a change now.
				successor := f.startBackends(node)
				f.point(s, successor...)
				f.awaitServed(s, node, successor...)
				load.assertUnbroken("after a change of backends")
			})
		})
	}
}

// kube-proxy removes the rules of its other modes before it has written its own, so it takes the mode nearest to Keelson's.
func TestGoingBackToKubeProxyFailsNoRequestAndLeavesNoRules(t *testing.T) {
	inEachMode(t, func(f *fixture, node *lab.Node, mode string) {
		stockMode := strings.Replace(mode, "ebpf", "nftables", 1)
		f.Cleanup(func() { f.restartIn(node, mode) })
		s, load := f.underSteadyLoad(node)
		f.Must(node.Stop(f.Ctx))
		f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, ProxyConfig: "mode: " + stockMode}))
		f.Must(node.StartDaemon(f.Ctx, "kube-proxy", "kube-proxy", "--config", lab.ProxyConfigFile, "--hostname-override", node.Name))
		f.eventually("kube-proxy's rules", func() error {
			_, err := node.Run(f.Ctx, "sh", "-c", "{ iptables-save; nft list table ip kube-proxy; } | grep -Eq '"+f.NS+".*-j KUBE-SVC-|chain service-.*"+f.NS+"'")
			return err
		})
		load.assertUnbroken("beside kube-proxy")

		f.on(node, keelson, "cleanup")
		f.eventually("kube-proxy's rules alone", f.hasOnly(node, footprintOf("stock "+stockMode)...))
		successor := f.startBackends(node)
		f.point(s, successor...)
		f.awaitServed(s, node, successor...)
		load.assertUnbroken("on kube-proxy")
	})
}

func TestProxyHalfRunsAloneBesideAStockKubelet(t *testing.T) {
	f := begin(t)
	backends := f.startBackends(stockNode, modeNodes()[0])
	s := f.expose(backends...)
	config, err := stockNode.ReadFile(f.Ctx, lab.ProxyConfigFile)
	f.Must(err)
	f.on(stockNode, "ln", "-sf", keelson, "/opt/kube-proxy")

	for mode, command := range map[string][]string{"iptables": {"/opt/kube-proxy"}, "nftables": {keelson, "proxy"}, "ebpf": {keelson, "proxy"}} {
		t.Run(mode, func(t *testing.T) {
			f := begin(t)
			f.Must(stockNode.WriteFile(f.Ctx, "/opt/proxy.yaml", strings.Replace(config, "mode: iptables", "mode: "+mode, 1), 0o644))
			f.Must(stockNode.StartDaemon(f.Ctx, "keelson-proxy", append(command, "--config", "/opt/proxy.yaml")...))
			f.Cleanup(func() {
				f.Must(stockNode.StopDaemon(f.Ctx, "keelson-proxy", syscall.SIGTERM))
				f.on(stockNode, keelson, "cleanup")
			})
			f.awaitMode(stockNode, mode)
			f.awaitServed(s, stockNode, backends...)
			load := f.startLoad(s, []*lab.Node{stockNode}, traffic.Fresh)
			load.assertUnbroken("beside a stock kubelet")
			f.Must(load.reaches(backends...)())
		})
	}
}
