package takeover

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
	proxyconfig "keelson/network/proxy/config"
)

// checkProxy decides whether Keelson would serve Services, and how.
func (s *survey) checkProxy(ctx context.Context) {
	s.kubeProxy = kubeProxyPod(s.pods, s.daemonSet)
	var err error
	s.manifest, err = findProxyManifest(s.cfg.StaticPodPath)
	switch installed := exists(s.proxyFile); {
	case s.noProxy && installed:
		s.add(fail, "proxy", "--no-proxy: the proxy half is installed already", `run "keelson uninstall" first`)
		return
	case s.noProxy:
		s.pass("proxy", "Services stay with whatever serves them now")
		return
	case err != nil:
	case s.kubeProxy != nil && s.manifest != nil:
		err = errors.New("both the pod " + s.kubeProxy.Name + " and " + s.manifest.path + " run kube-proxy")
	case installed:
		if s.proxyConfig, err = proxyconfig.Load(s.proxyFile); err == nil {
			s.servingMode = s.proxyConfig.Mode
			s.refreshProxyConfig(ctx)
		}
	case s.kubeProxy != nil || s.manifest != nil:
		if s.proxyConfig, err = s.configOnNode(ctx); err == nil {
			s.servingMode, s.origin = s.proxyConfig.Mode, originOf(s.proxyConfig)
		}
	case s.proxyMode != "":
		err = errors.New("--proxy-mode: this node has no static pod of kube-proxy, and no pod of the DaemonSet kube-system/" + s.daemonSet + ", to replace")
	default:
		s.pass("proxy", "this node has no static pod of kube-proxy, and no pod of the DaemonSet kube-system/%s, so Services stay with whatever serves them now", s.daemonSet)
		return
	}
	if err == nil && (!s.proxyConfig.HealthzAddress.IsValid() || !s.proxyConfig.MetricsAddress.IsValid()) {
		err = errors.New("the proxy's health or metrics port is off, and a safe handover needs both")
	}
	if !s.require("proxy", err, proxyRemedy) {
		s.proxyConfig = nil
		return
	}
	s.proxyConfig.Mode = cmp.Or(s.proxyMode, s.proxyConfig.Mode)
	s.pass("proxy", "Keelson serves Services in place of %s, with its configuration, in mode %s", s.daemonSet, s.proxyConfig.Mode)
	for _, warning := range s.proxyConfig.Warnings {
		s.add(warn, "proxy", warning, "remove the setting, or use --no-proxy if you depend on it")
	}
	s.checkProxySideEffects()
	if s.node == nil {
		return
	}
	if _, labelled := s.node.Labels[proxyLabel]; labelled && s.kubeProxy != nil {
		s.add(warn, "proxy", "kube-proxy runs here despite the label "+proxyLabel+`, and serves Services while it does; "kubeadm upgrade" removes its affinity`,
			`run "keelson install" with --admin-kubeconfig`)
	}
	err = s.asNode.canWatchServices(ctx)
	switch s.needsGrant = err != nil; {
	case err == nil:
		s.pass("credentials", "the node may follow Services and EndpointSlices")
	case s.asAdmin != nil:
		s.add(warn, "credentials", err.Error(), `"keelson install" grants that to all nodes`)
	default:
		s.add(fail, "credentials", err.Error(), "give --admin-kubeconfig, or run once for the cluster: "+grantCommand)
	}
}

// stockPod returns kube-proxy's pod on this node, or nil.
func (s *survey) stockPod() *v1.Pod {
	if s.manifest != nil {
		return s.manifest.pod
	}
	return s.kubeProxy
}

// configOnNode returns the configuration of stockPod.
func (s *survey) configOnNode(ctx context.Context) (*proxyconfig.Config, error) {
	if s.node == nil {
		return nil, errors.New("taking over Services needs the API server")
	}
	return configOf(ctx, placedOn(s.node, s.stockPod()), s.cfg.RootDir, podObjects{s.asNode})
}

// checkProxySideEffects warns of what changes when Services move from kube-proxy's pod into the unit.
func (s *survey) checkProxySideEffects() {
	if s.unit != nil && s.unit.filtersAddresses {
		s.add(warn, "proxy", "the unit's IPAddressDeny also holds for the proxy's health and metrics ports", "add the addresses of load balancers and scrapers to IPAddressAllow")
	}
	pod := s.stockPod()
	if pod == nil {
		return
	}
	for c := range podspec.Containers(pod) {
		if !podspec.IsKubeProxy(*c) {
			s.add(warn, "proxy", "the container "+c.Name+" leaves the node with kube-proxy's pod", "do its work, such as setting sysctls, in another way, or use --no-proxy")
		}
	}
}

// refreshProxyConfig replaces the loaded copy if kube-proxy's configuration has changed since the copy was made.
func (s *survey) refreshProxyConfig(ctx context.Context) {
	text, _ := os.ReadFile(s.proxyFile) // it has just been loaded
	if _, rest, ok := strings.Cut(string(text), originPrefix); ok {
		s.origin, _, _ = strings.Cut(rest, "\n")
	}
	var stock *proxyconfig.Config
	var err error
	switch {
	case s.manifest != nil:
		stock, err = s.configOnNode(ctx)
	case s.asAdmin != nil && s.node != nil:
		stock, err = s.asAdmin.kubeProxyConfig(ctx, s.daemonSet, s.node)
	default:
		return
	}
	if err != nil {
		s.add(warn, "proxy", s.proxyFile+" was not compared with kube-proxy's configuration: "+err.Error(), "if that has changed, make the same change in the file")
		return
	}
	origin := originOf(stock)
	wasMode, _, _ := strings.Cut(s.origin, " ")
	// A mode that was chosen for this node stays.
	if s.proxyConfig.Mode != wasMode {
		stock.Mode = s.proxyConfig.Mode
	}
	switch {
	case origin == s.origin || originOf(stock) == originOf(s.proxyConfig):
	case s.origin == "":
		s.add(warn, "proxy", s.proxyFile+" differs from kube-proxy's configuration, and does not say which of them has changed",
			`if you did not edit the file, run "keelson uninstall" and "keelson install"`)
	default:
		s.add(warn, "proxy", "kube-proxy's configuration has changed since it was copied to "+s.proxyFile, `"keelson install" copies it again, over any edits`)
		s.proxyConfig, s.origin, s.copyIsStale = stock, origin, true
	}
}
