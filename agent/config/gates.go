package config

import (
	"os"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"keelson/internal/gates"
)

// turnsOffBeta reports whether a beta gate, or AllBeta in its place, is set to false.
func (c *Config) turnsOffBeta(gate string) bool {
	on, set := c.FeatureGates[gate]
	if !set {
		on, set = c.FeatureGates["AllBeta"]
	}
	return set && !on
}

func (c *Config) turnsOff(gate string) bool {
	on, set := c.FeatureGates[gate]
	return set && !on
}

// applyGates carries out the gates that Keelson honours, and judges the others.
func (l *loader) applyGates(c *Config) error {
	c.IgnoreExecProbeTimeouts = c.turnsOff("ExecProbeTimeout")
	c.NoCheckpoints = c.turnsOffBeta("ContainerCheckpoint")
	if c.turnsOff("KubeletEnsureSecretPulledImages") && c.ImagePullCredentialsVerificationPolicy == "" {
		c.ImagePullCredentialsVerificationPolicy = kubeletv1beta1.NeverVerify
	}
	_, noSELinux := os.Stat("/sys/fs/selinux/enforce")
	warnings, err := gates.Judge(gates.Kubelet, c.FeatureGates, map[string]bool{
		"cpuManagerPolicy":          c.CPUManagerPolicy == "static",
		"memoryManagerPolicy":       c.MemoryManagerPolicy == kubeletv1beta1.StaticMemoryManagerPolicy,
		"memorySwap":                c.MemorySwap.SwapBehavior == "LimitedSwap",
		"evictionMaxPodGracePeriod": c.EvictionMaxPodGracePeriod > 0,
		"SELinux":                   noSELinux == nil,
	}, l.locate)
	l.warnings = append(l.warnings, warnings...)
	return err
}
