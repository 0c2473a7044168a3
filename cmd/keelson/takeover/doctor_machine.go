package takeover

import (
	"cmp"
	"context"

	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/agent/cgroup"
	"keelson/agent/node"
	"keelson/cri"
	"keelson/network/pod/cni"
	"keelson/network/proxy"
	proxyconfig "keelson/network/proxy/config"
)

// checkRuntime checks the container runtime, and then the cgroups and CNI, whose settings come from it.
func (s *survey) checkRuntime(ctx context.Context) *rt.RuntimeFeatures {
	const remedy = "start the runtime with its CRI service on, or correct containerRuntimeEndpoint"
	runtime, err := cri.Dial(s.cfg.ContainerRuntimeEndpoint, s.cfg.ImageServiceEndpoint, callTimeout)
	if !s.require("runtime", err, remedy) {
		return nil
	}
	defer func() { _ = runtime.Close() }()
	version, versionErr := runtime.Version(ctx, &rt.VersionRequest{})
	status, statusErr := runtime.Status(ctx, &rt.StatusRequest{})
	driver, driverErr := runtime.CgroupDriver(ctx)
	if err := cmp.Or(versionErr, statusErr, driverErr); err != nil {
		s.add(fail, "runtime", s.cfg.ContainerRuntimeEndpoint+": "+cri.ErrorMessage(err), remedy)
		return nil
	}
	s.pass("runtime", "%s %s answers", version.GetRuntimeName(), version.GetRuntimeVersion())
	for _, c := range status.GetStatus().GetConditions() {
		if c.GetType() == rt.RuntimeReady && !c.GetStatus() {
			s.add(fail, "runtime", "it is not ready: "+c.GetReason()+" "+c.GetMessage(), "see the runtime's log")
		} else if c.GetType() == rt.NetworkReady && !c.GetStatus() {
			s.add(warn, "cni", "the runtime has no pod network: "+c.GetMessage(), "install a network add-on")
		}
	}
	s.checkCgroups(cmp.Or(driver, s.cfg.CgroupDriver))

	layout, err := cni.Locate(ctx, runtime)
	if err != nil {
		s.add(warn, "cni", "not checked: "+err.Error(), "see that a new pod gets an address before you switch")
		return status.GetFeatures()
	}
	s.cniFiles, _ = layout.Files() // the diagnosis names what cannot be read
	faults := layout.Diagnose(ctx)
	if len(faults) == 0 {
		s.pass("cni", "its configuration and plugins are sound")
	}
	for _, fault := range faults {
		s.add(warn, "cni", fault, "repair or reinstall the network add-on; new pods need it under either agent")
	}
	return status.GetFeatures()
}

func (s *survey) checkCgroups(driver string) {
	_, err := cgroup.New(cgroup.Options{Driver: driver, Root: s.cfg.CgroupRoot, PerQOS: *s.cfg.CgroupsPerQOS, PodPIDsLimit: *s.cfg.PodPidsLimit})
	if !s.require("cgroups", err, "add what is missing, or correct cgroupDriver and cgroupRoot") {
		return
	}
	version := 1
	if cgroup.IsV2() {
		version = 2
	}
	s.pass("cgroups", "v%d, with the %s driver", version, driver)
}

// checkKernel returns the mode that the proxy half would run in, or "" if it would not.
func (s *survey) checkKernel(ctx context.Context) string {
	s.checkHost(ctx)
	if s.cfg.ProtectKernelDefaults {
		// With protect set, TuneKernel only reads.
		s.require("kernel", node.TuneKernel("/proc/sys", true), "set it in /etc/sysctl.d; Keelson would not start")
	}
	// If the node is switched by hand, the kubelet's flags may turn the proxy half on.
	asked := s.cfg.ProxyMode
	if s.proxyConfig != nil {
		asked = cmp.Or(asked, s.proxyConfig.Mode)
	} else if own, err := proxyconfig.Load(s.cfg.ProxyConfig); err == nil && s.cfg.ProxyConfig != "" {
		asked = cmp.Or(asked, own.Mode)
	}
	if asked == "" {
		return ""
	}
	mode, err := proxy.SupportedMode(ctx, asked)
	if s.require("kernel", err, "add what is missing, or choose another mode: --proxy-mode=auto takes the best that works") {
		s.pass("kernel", "it has all that proxy mode %s needs", mode)
	}
	return mode
}
