package takeover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"keelson/agent/config"
	"keelson/cri/images"
	proxyconfig "keelson/network/proxy/config"
)

// A survey is what the doctor finds, and what the switch is made from.
type survey struct {
	report
	host
	options

	// Each of these is nil if it is not there, or cannot be had.
	unit        *unit
	cfg         *config.Config
	asNode      *api
	asAdmin     *api
	node        *v1.Node
	kubeProxy   *v1.Pod
	proxyConfig *proxyconfig.Config

	args []string
	pods []v1.Pod
	// needsGrant is true if the proxy half lacks its permission.
	needsGrant bool
	// origin describes the configuration of kube-proxy that proxyConfig comes from, and
	// servingMode is the mode in which Services are served now. Either may be unknown.
	origin, servingMode string
	copyIsStale         bool
	cniFiles            []string
}

// examine runs every check. It changes nothing on the node or in the cluster.
func examine(ctx context.Context, h host, o options) *survey {
	s := &survey{report: report{Safe: true}, host: h, options: o}
	if !s.findKubelet(ctx) || !s.checkConfig() {
		return s
	}
	s.checkParts()
	features := s.checkRuntime(ctx)
	s.checkCredentials(ctx)
	s.checkProxy(ctx)
	if mode := s.checkKernel(ctx); mode != "" {
		s.checkCalico(ctx, s.servingMode, mode)
	}
	if s.node != nil {
		s.checkVersions(ctx)
		s.checkPods(ctx, features)
	}
	if s.byHand = s.unit == nil; s.Safe && !s.byHand {
		if _, err := s.makePlan(ctx); err != nil {
			s.add(fail, "install", err.Error(), "correct that, or leave Services as they are with --no-proxy")
		}
	}
	return s
}

// findKubelet learns the flags that Keelson would be started with.
func (s *survey) findKubelet(ctx context.Context) bool {
	if s.args = s.kubeletArgs; s.args != nil {
		return true
	}
	var err error
	var next []string
	if s.unit, err = s.host.unit(ctx); err == nil {
		next, err = s.unit.args()
	}
	if err != nil {
		s.unit = nil
		running := s.host.findKubelet()
		if running.pid == "" {
			s.add(fail, "kubelet", "no kubelet runs, and "+err.Error(), "name its flags: keelson doctor -- --config=FILE --kubeconfig=FILE")
			return false
		}
		gravity := warn
		if s.installing {
			gravity = fail
		}
		s.add(gravity, "kubelet", fmt.Sprintf("the flags are those of process %s, since %v", running.pid, err),
			`"keelson install" needs that unit; without it, start keelson in place of the kubelet, with the same flags`)
		s.args = running.args
		return s.enter(s.proc + "/" + running.pid + "/cwd")
	}
	s.args = next
	switch running := s.mainProcess(ctx); {
	case running.pid == "":
		s.add(warn, "kubelet", unitName+" is not running", "see why first: journalctl -u kubelet")
	case strings.Contains(s.unit.arguments, "%"):
		// Only systemd knows what its specifiers stand for.
		s.args = slices.DeleteFunc(running.args, func(arg string) bool { return arg == s.proxyFlag() })
	case running.program != s.program && !slices.Equal(running.args, next):
		s.add(warn, "kubelet", fmt.Sprintf("it runs with %q, but its next start would have %q", running.args, next),
			"restart the kubelet first, so that the switch changes nothing else")
	}
	s.pass("kubelet", "%s runs %s %s", unitName, s.unit.program, strings.Join(s.args, " "))
	if !regexp.MustCompile(`^[\w/.+-]+$`).MatchString(s.program) || strings.HasPrefix(s.program, "/tmp/") || strings.HasPrefix(s.program, "/run/") {
		s.add(fail, "kubelet", "the unit cannot rely on the path "+s.program, "copy the program to /usr/bin/keelson, and run that")
	}
	return s.enter(s.unit.workingDir)
}

// enter makes relative paths mean what they do to the kubelet.
func (s *survey) enter(dir string) bool {
	err := os.Chdir(dir)
	if err != nil {
		s.add(fail, "kubelet", err.Error(), "run this as root")
	}
	return err == nil
}

func (s *survey) proxyFlag() string { return "--proxy-config=" + s.proxyFile }

func (s *survey) checkConfig() bool {
	cfg, warnings, err := config.Load(s.args)
	if err != nil {
		s.add(fail, "config", err.Error(), "correct or remove it; Keelson would not start")
		return false
	}
	for _, warning := range warnings {
		s.add(warn, "config", warning, "remove the setting, or stay on stock if you depend on it")
	}
	if s.cfg = cfg; len(warnings) == 0 {
		s.pass("config", "every setting is honoured")
	}
	return true
}

// checkParts finds what stops the start though the kubelet's own files load.
func (s *survey) checkParts() {
	_, err := images.New(nil, nil, nil, images.Options{
		RootDir: s.cfg.RootDir, ProviderConfig: s.cfg.ImageCredentialProviderConfig, ProviderBinDir: s.cfg.ImageCredentialProviderBinDir,
	})
	_, proxyErr := proxyconfig.Load(s.cfg.ProxyConfig)
	if err := errors.Join(err, proxyErr); err != nil {
		s.add(fail, "config", err.Error(), "correct or remove it; Keelson would not start")
	}
}

func (s *survey) checkCredentials(ctx context.Context) {
	var err error
	if s.adminConfig != "" {
		if s.asAdmin, err = connect(s.adminConfig, func(*rest.Config) {}); err != nil {
			s.add(fail, "credentials", err.Error(), "give --admin-kubeconfig an administrator's, such as /etc/kubernetes/admin.conf")
		}
	}
	if s.cfg.Kubeconfig == "" {
		s.pass("credentials", "there is no kubeconfig, so only static pods run; they were not checked")
		return
	}
	var node *v1.Node
	if s.asNode, err = connectAsNode(s.cfg); err == nil {
		node, err = s.asNode.Nodes().Get(ctx, s.cfg.NodeName, metav1.GetOptions{})
	}
	if err == nil {
		s.pods, err = s.asNode.podsOn(ctx, s.cfg.NodeName)
	}
	if err != nil {
		s.add(fail, "credentials", err.Error(), "the node must have joined and reach its API server: check "+s.cfg.Kubeconfig+" and its certificate")
		return
	}
	s.node = node
	s.pass("credentials", "%s reaches %s as %s", s.cfg.Kubeconfig, s.asNode.Host(), node.Name)
}

// checkProxy decides whether Keelson would serve Services, and how.
func (s *survey) checkProxy(ctx context.Context) {
	s.kubeProxy = kubeProxyPod(s.pods, s.daemonSet)
	var err error
	switch taken := exists(s.proxyFile); {
	case s.noProxy && taken:
		s.add(fail, "proxy", "--no-proxy: the proxy half is installed already", `run "keelson uninstall" first`)
		return
	case s.noProxy:
		s.pass("proxy", "Services stay with whatever serves them now")
		return
	case taken:
		if s.proxyConfig, err = proxyconfig.Load(s.proxyFile); err == nil {
			s.servingMode = s.proxyConfig.Mode
			s.followKubeProxy(ctx)
		}
	case s.kubeProxy != nil:
		if s.proxyConfig, err = configOf(s.kubeProxy, s.cfg.RootDir); err == nil {
			s.servingMode, s.origin = s.proxyConfig.Mode, originOf(s.proxyConfig)
		}
	case s.proxyMode != "":
		err = errors.New("--proxy-mode: this node has no pod of the DaemonSet kube-system/" + s.daemonSet + " to replace")
	default:
		s.pass("proxy", "this node has no pod of the DaemonSet kube-system/%s, so Services stay with whatever serves them now", s.daemonSet)
		return
	}
	if err == nil && (!s.proxyConfig.HealthzAddress.IsValid() || !s.proxyConfig.MetricsAddress.IsValid()) {
		err = errors.New("the proxy's health or metrics port is off, and a safe handover needs both")
	}
	if err != nil {
		s.proxyConfig = nil
		s.add(fail, "proxy", err.Error(), "correct that, or leave Services as they are with --no-proxy")
		return
	}
	s.proxyConfig.Mode = cmp.Or(s.proxyMode, s.proxyConfig.Mode)
	s.pass("proxy", "Keelson serves Services in place of %s, with its configuration, in mode %s", s.daemonSet, s.proxyConfig.Mode)
	for _, warning := range s.proxyConfig.Warnings {
		s.add(warn, "proxy", warning, "remove the setting, or use --no-proxy if you depend on it")
	}
	if s.node == nil {
		return
	}
	if _, labelled := s.node.Labels[proxyLabel]; labelled && s.kubeProxy != nil {
		s.add(warn, "proxy", "kube-proxy runs here despite the label "+proxyLabel+`, and serves Services while it does; "kubeadm upgrade" removes its affinity`,
			`run "keelson install" with --admin-kubeconfig`)
	}
	err = s.asNode.mayFollowServices(ctx)
	switch s.needsGrant = err != nil; {
	case err == nil:
		s.pass("credentials", "the node may follow Services and EndpointSlices")
	case s.asAdmin != nil:
		s.add(warn, "credentials", err.Error(), `"keelson install" grants that to all nodes`)
	default:
		s.add(fail, "credentials", err.Error(), "give --admin-kubeconfig, or run once for the cluster: "+grantLine)
	}
}
