package xtables

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAnUnchangedGenerationNeverExpires(t *testing.T) {
	for unchanged, want := range map[fingerprint]int{{generation: 7}: 1, {layout: "same"}: 2} {
		synctest.Test(t, func(t *testing.T) {
			var detector ChangeDetector
			reads := 0
			for range 3 {
				if err := detector.verifyAt(unchanged, func() error { reads++; return nil }); err != nil {
					t.Fatal(err)
				}
				time.Sleep(layoutTTL / 2)
			}
			if reads != want {
				t.Errorf("with %+v the tables were read %d times, want %d", unchanged, reads, want)
			}
		})
	}
}
