package config

import (
	"strings"
	"testing"
)

func TestNetworkPoliciesAreEnforcedByDefaultOnlyOnTheBuiltInNetwork(t *testing.T) {
	for flags, want := range map[string]bool{
		"--kubeconfig=k":                                             false,
		"--kubeconfig=k --network-policy":                            true,
		"--kubeconfig=k --pod-network=bridge":                        true,
		"--kubeconfig=k --pod-network=bridge --network-policy=false": false,
		"--pod-cidr=10.0.0.0/24 --pod-network=bridge":                false,
	} {
		c, _ := load(t, strings.Fields(flags)...)
		equal(t, flags, c.EnforcesNetworkPolicy(), want)
	}
}
