package config

import (
	"errors"
	"strings"
	"testing"
)

// FuzzFlags checks that a flag's value is refused by an error that names a setting, or can be used.
func FuzzFlags(f *testing.F) {
	var names []string
	for _, flag := range new(loader).flags(Default()) {
		// These two would have it read files.
		if flag.name != "config" && flag.name != "config-dir" {
			f.Add(uint8(len(names)), "memory=9223372036854775808")
			names = append(names, flag.name)
		}
	}
	f.Fuzz(func(t *testing.T, index uint8, value string) {
		name := names[int(index)%len(names)]
		c, _, err := Load([]string{"--" + name + "=" + value})
		if err != nil {
			if !errors.As(err, new(VersionRequest)) && !strings.Contains(err.Error(), ": ") {
				t.Fatalf("--%s: the error %q names no setting", name, err)
			}
			return
		}
		reserved, err := c.Reserved()
		if err != nil {
			t.Fatalf("--%s was accepted, but: %v", name, err)
		}
		for resource, amount := range reserved {
			if amount.Value() < 0 {
				t.Fatalf("--%s reserves %d of %s", name, amount.Value(), resource)
			}
		}
	})
}

// FuzzThresholds checks that an accepted threshold is the amount that was written, and has not overflowed.
func FuzzThresholds(f *testing.F) {
	for _, seed := range []string{"100Mi", "0.5", "10%", "100%", "NaN%", "-1", "10E", "1e19", "9999Ei"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		threshold, err := parseThreshold(text)
		if err != nil {
			return
		}
		if !(threshold.share >= 0 && threshold.share <= 1) {
			t.Fatalf("the share is %v", threshold.share)
		}
		if written, err := parseAmount(text); err == nil && (written.CmpInt64(threshold.amount) > 0 || threshold.amount < 0 || written.CmpInt64(threshold.amount-1) <= 0) {
			t.Fatalf("the amount is %d", threshold.amount)
		}
	})
}
