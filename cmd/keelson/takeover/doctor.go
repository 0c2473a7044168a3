package takeover

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/agent/config"
	"keelson/cri/images"
	proxyconfig "keelson/network/proxy/config"
)

const (
	configRemedy = "correct or remove it; Keelson would not start"
	proxyRemedy  = "correct that, or leave Services as they are with --no-proxy"
)

// A survey holds what the checks have found out about the node. install and uninstall derive their steps from it.
type survey struct {
	report
	host
	options

	// Each of these is nil if it does not exist or could not be read.
	unit    *unit
	cfg     *config.Config
	asNode  *apiClient
	asAdmin *apiClient
	node    *v1.Node
	// kubeProxy is the pod of kube-proxy's DaemonSet, and manifest the file of its static pod.
	kubeProxy   *v1.Pod
	manifest    *proxyManifest
	proxyConfig *proxyconfig.Config

	args []string
	pods []v1.Pod
	// needsGrant is true if the node may not list and watch Services and EndpointSlices.
	needsGrant bool
	// origin is the originOf the kube-proxy configuration that proxyConfig was copied from. servingMode is the mode
	// that serves Services now. Either is empty if unknown.
	origin, servingMode string
	copyIsStale         bool
	cniFiles            []string
}

// runChecks runs every check. It changes nothing on the node or in the cluster.
func runChecks(ctx context.Context, h host, o options) *survey {
	s := &survey{report: report{Safe: true}, host: h, options: o}
	if !s.findKubelet(ctx) || !s.checkConfig() {
		return s
	}
	s.checkReferencedFiles()
	features := s.checkRuntime(ctx)
	s.checkCredentials(ctx)
	s.checkProxy(ctx)
	if mode := s.checkKernel(ctx); mode != "" {
		s.checkCalico(ctx, mode)
	}
	if s.node != nil {
		s.checkVersions(ctx)
		s.checkPods(ctx, features)
		s.checkNetworkPolicy(ctx)
	}
	if s.byHand = s.unit == nil; s.Safe && !s.byHand {
		_, err := s.makePlan(ctx)
		s.require("install", err, proxyRemedy)
	}
	return s
}

// findKubelet finds the flags that Keelson would be started with: from the command line, the unit or a running kubelet.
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
		severity := warn
		if s.installing {
			severity = fail
		}
		s.add(severity, "kubelet", fmt.Sprintf("the flags are those of process %s, since %v", running.pid, err), manualSwitch(s.program, running.args, err))
		s.args = running.args
		return s.chdir(s.proc + "/" + running.pid + "/cwd")
	}
	s.args = next
	switch running := s.mainProcess(ctx); {
	case running.pid == "" && s.unit.wrapper != "" && s.installing && !exists(s.dropIn):
		s.add(fail, "kubelet", unitName+" is not running, so nothing shows whether its wrapper gives way to the kubelet", "see why first: journalctl -u kubelet")
	case running.pid == "":
		s.add(warn, "kubelet", unitName+" is not running", "see why first: journalctl -u kubelet")
	case s.unit.wrapper != "" && !slices.Contains([]string{"kubelet", "keelson", filepath.Base(s.program)}, filepath.Base(running.program)):
		// systemd would take no notification from Keelson, and would leave it running at a stop.
		s.add(fail, "kubelet", fmt.Sprintf("the main process of %s is %s, and not the kubelet", unitName, running.program), wrapperRemedy)
	case s.unit.hidesArgs(next, running.args):
		s.args = s.withoutProxyFlag(running.args)
	case running.program != s.program && !slices.Equal(running.args, next):
		s.add(warn, "kubelet", fmt.Sprintf("it runs with %q, but its next start would have %q", running.args, next),
			"restart the kubelet first, so that the switch changes nothing else")
	}
	s.pass("kubelet", "%s runs %s%s %s", unitName, s.unit.wrapper, s.unit.program, strings.Join(s.args, " "))
	if !regexp.MustCompile(`^[\w/.+-]+$`).MatchString(s.program) || strings.HasPrefix(s.program, "/tmp/") || strings.HasPrefix(s.program, "/run/") {
		s.add(fail, "kubelet", "the unit cannot rely on the path "+s.program, "copy the program to /usr/bin/keelson, and run that")
	}
	return s.chdir(s.unit.workingDir)
}

// chdir changes to the kubelet's working directory, so that relative paths in its flags resolve.
func (s *survey) chdir(dir string) bool {
	return s.require("kubelet", os.Chdir(dir), "run this as root")
}

func (s *survey) proxyFlag() string { return "--proxy-config=" + s.proxyFile }

func (s *survey) withoutProxyFlag(args []string) []string {
	return slices.DeleteFunc(slices.Clone(args), func(arg string) bool { return arg == s.proxyFlag() })
}

func (s *survey) checkConfig() bool {
	cfg, warnings, err := config.Load(s.args)
	if !s.require("config", err, configRemedy) {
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

// checkReferencedFiles loads the credential provider and proxy configurations. An error in either would stop Keelson's
// start.
func (s *survey) checkReferencedFiles() {
	_, err := images.New(nil, nil, nil, images.Options{
		RootDir: s.cfg.RootDir, ProviderConfig: s.cfg.ImageCredentialProviderConfig, ProviderBinDir: s.cfg.ImageCredentialProviderBinDir,
	})
	_, proxyErr := proxyconfig.LoadInMode(s.cfg.ProxyConfig, s.cfg.ProxyMode)
	s.require("config", errors.Join(err, proxyErr), configRemedy)
}

func (s *survey) checkCredentials(ctx context.Context) {
	var err error
	if s.adminConfig != "" {
		s.asAdmin, err = connect(s.adminConfig, nil)
		s.require("credentials", err, "give --admin-kubeconfig an administrator's, such as /etc/kubernetes/admin.conf")
	}
	if s.cfg.Kubeconfig == "" {
		s.pass("credentials", "there is no kubeconfig, so only static pods run; they were not checked")
		return
	}
	var node *v1.Node
	if s.asNode, err = connect(s.cfg.Kubeconfig, s.cfg); err == nil {
		node, err = s.asNode.Nodes().Get(ctx, s.cfg.NodeName, metav1.GetOptions{})
	}
	if err == nil {
		s.pods, err = s.asNode.podsOn(ctx, s.cfg.NodeName)
	}
	if s.require("credentials", err, "the node must have joined and reach its API server: check "+s.cfg.Kubeconfig+" and its certificate") {
		s.node = node
		s.pass("credentials", "%s reaches %s as %s", s.cfg.Kubeconfig, s.asNode.Host(), node.Name)
	}
}
