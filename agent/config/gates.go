package config

import (
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/internal/gates"
	"keelson/internal/selinux"
	"keelson/internal/version"
)

// applyGates changes the settings that a feature gate overrides, or whose default it gives.
func (l *loader) applyGates(c *Config) {
	if c.Gates.TurnedOff("KubeletEnsureSecretPulledImages") && c.ImagePullCredentialsVerificationPolicy == "" {
		c.ImagePullCredentialsVerificationPolicy = kubeletv1beta1.NeverVerify
	}
	if c.Gates.TurnedOff("QOSReserved") {
		c.QOSReserved = nil
	}
	// This default can stop the start, so an upgrade of the control plane must not change it.
	if _, given := l.origins["failCgroupV1"]; !given && c.PinnedRelease != 0 {
		*c.FailCgroupV1 = gates.Set{Current: version.NewCurrent(c.PinnedRelease)}.On("FailCgroupV1ByDefault")
	}
}

// checkGates warns about, or rejects, each feature gate that Keelson does not honour.
func (l *loader) checkGates(c *Config) error {
	pinsCPUs, pinsMemory := c.CPUManagerPolicy == "static", c.MemoryManagerPolicy == kubeletv1beta1.StaticMemoryManagerPolicy
	warnings, err := gates.Check(gates.Kubelet, c.FeatureGates, map[string]bool{
		"cpuManagerPolicy":          pinsCPUs,
		"memoryManagerPolicy":       pinsMemory,
		"pinning":                   pinsCPUs || pinsMemory,
		"memorySwap":                c.MemorySwap.SwapBehavior == "LimitedSwap",
		"evictionMaxPodGracePeriod": c.EvictionMaxPodGracePeriod > 0,
		"SELinux":                   selinux.Enabled(),
	}, l.locate)
	l.warnings = append(l.warnings, warnings...)
	return err
}
