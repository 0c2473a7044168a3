package server

import (
	"crypto/tls"
	"strings"
	"testing"

	"keelson/agent/config"
)

func TestOnlyTheConfiguredCurvesAreOffered(t *testing.T) {
	f := start(t, func(cfg *config.Config) { cfg.TLSCurvePreferences = []int32{int32(tls.CurveP384)} })
	for curve, want := range map[tls.CurveID]bool{tls.CurveP384: true, tls.X25519: false} {
		conn, err := tls.Dial("tcp", strings.TrimPrefix(f.secure, "https://"), &tls.Config{InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{curve}})
		if (err == nil) != want {
			t.Errorf("%v: %v", curve, err)
		} else if want {
			must(t, conn.Close())
		}
	}
	cfg := testConfig(t.TempDir())
	cfg.TLSCurvePreferences = []int32{7}
	if _, err := New(testOptions(cfg, &fakeNode{})); err == nil || !strings.Contains(err.Error(), "tlsCurvePreferences") {
		t.Errorf("an unknown curve: %v", err)
	}
}
