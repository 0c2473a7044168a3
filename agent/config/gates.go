package config

import (
	"os"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/internal/gates"
)

// betaGateOff reports whether a beta gate is set to false, directly or through AllBeta.
func (c *Config) betaGateOff(gate string) bool {
	on, set := c.FeatureGates[gate]
	if !set {
		on, set = c.FeatureGates["AllBeta"]
	}
	return set && !on
}

func (c *Config) gateOff(gate string) bool {
	on, set := c.FeatureGates[gate]
	return set && !on
}

// applyGates applies the feature gates that Keelson implements, and checks the others.
func (l *loader) applyGates(c *Config) error {
	c.IgnoreExecProbeTimeouts = c.gateOff("ExecProbeTimeout")
	c.NoCheckpoints = c.betaGateOff("ContainerCheckpoint")
	if c.gateOff("KubeletEnsureSecretPulledImages") && c.ImagePullCredentialsVerificationPolicy == "" {
		c.ImagePullCredentialsVerificationPolicy = kubeletv1beta1.NeverVerify
	}
	_, noSELinux := os.Stat("/sys/fs/selinux/enforce")
	warnings, err := gates.Check(gates.Kubelet, c.FeatureGates, map[string]bool{
		"cpuManagerPolicy":          c.CPUManagerPolicy == "static",
		"memoryManagerPolicy":       c.MemoryManagerPolicy == kubeletv1beta1.StaticMemoryManagerPolicy,
		"memorySwap":                c.MemorySwap.SwapBehavior == "LimitedSwap",
		"evictionMaxPodGracePeriod": c.EvictionMaxPodGracePeriod > 0,
		"SELinux":                   noSELinux == nil,
	}, l.locate)
	l.warnings = append(l.warnings, warnings...)
	return err
}
