package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestMemoryIsNeitherThrottledNorProtectedByDefault(t *testing.T) {
	if c, _ := load(t); c.MemoryThrottlingFactor != nil || c.TieredReservation() {
		t.Errorf("the factor is %v and the policy %s", c.MemoryThrottlingFactor, c.MemoryReservationPolicy)
	}
}

func TestMemoryQoSSettingsAreChecked(t *testing.T) {
	for text, want := range map[string]string{
		"memoryThrottlingFactor: 1\nmemoryReservationPolicy: TieredReservation":        "<nil>",
		"memoryThrottlingFactor: 0.9\nfeatureGates: {MemoryQoS: false}":                "<nil>",
		"memoryThrottlingFactor: 0":                                                    "memoryThrottlingFactor: got 0",
		"memoryThrottlingFactor: 1.1":                                                  "memoryThrottlingFactor: got 1.1",
		"memoryReservationPolicy: Hard":                                                `memoryReservationPolicy: got "Hard"`,
		"memoryReservationPolicy: TieredReservation\nfeatureGates: {MemoryQoS: false}": "needs the gate MemoryQoS",
	} {
		_, _, err := Load([]string{"--config", write(t, t.TempDir(), "config.yaml", header+text)})
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %s", text, err, want)
		}
	}
}
