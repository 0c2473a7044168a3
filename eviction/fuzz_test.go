package eviction

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"
)

// FuzzAmounts checks that an accepted amount is a share of the whole, or no less than was written.
func FuzzAmounts(f *testing.F) {
	for _, seed := range []string{"100Mi", "0.5", "10%", "NaN%", "-1", "10E", "1e19"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseAmount(text)
		if err != nil {
			return
		}
		if written, err := resource.ParseQuantity(text); err == nil && written.CmpInt64(got.fixed) > 0 || !(got.share >= 0 && got.share <= 1) {
			t.Fatalf("got %+v", got)
		}
	})
}
