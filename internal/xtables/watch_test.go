package xtables

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyAGenerationIsTrustedForGood(t *testing.T) {
	for unchanged, want := range map[stamp]int{{generation: 7}: 1, {layout: "same"}: 2} {
		synctest.Test(t, func(t *testing.T) {
			var watch Watch
			reads := 0
			for range 3 {
				if err := watch.verifyAt(unchanged, func() error { reads++; return nil }); err != nil {
					t.Fatal(err)
				}
				time.Sleep(layoutTrust / 2)
			}
			if reads != want {
				t.Errorf("with %+v the tables were read %d times, want %d", unchanged, reads, want)
			}
		})
	}
}
