package config

import kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

// TieredReservation reports whether memory requests are protected from reclaim.
func (c *Config) TieredReservation() bool {
	return c.MemoryReservationPolicy == kubeletv1beta1.TieredReservationMemoryReservationPolicy
}

func (v *validator) memoryQoS(c *Config) {
	const policy = "memoryReservationPolicy"
	if factor := c.MemoryThrottlingFactor; factor != nil {
		v.require(0 < *factor && *factor <= 1, "memoryThrottlingFactor", "got %v, want more than 0 and at most 1", *factor)
	}
	v.require(c.TieredReservation() || c.MemoryReservationPolicy == kubeletv1beta1.NoneMemoryReservationPolicy,
		policy, "got %q, want None or TieredReservation", c.MemoryReservationPolicy)
	v.require(!c.TieredReservation() || !c.Gates.TurnedOff("MemoryQoS"), policy, "TieredReservation needs the gate MemoryQoS, which featureGates turns off")
}
