package proxy

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestARefusalIsNewsOnceAndOnlyIfItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failures := &watchFailures{spells: map[string]spell{}}
		var news []bool
		for _, seconds := range []time.Duration{0, 2, 3600, 3, 3, 3} {
			time.Sleep(seconds * time.Second)
			news = append(news, failures.lasted("services", 5*time.Second))
		}
		if want := []bool{false, false, false, false, true, false}; !slices.Equal(news, want) {
			t.Errorf("got %v, want %v", news, want)
		}
	})
}
