package version

import (
	"strings"
	"testing"
)

func TestTheVersionIsNeverNewerThanTheServerOrThePin(t *testing.T) {
	for _, test := range []struct {
		server string
		pinned Release
		want   string
	}{
		{"v1.34.3", 0, "v1.34.3"},
		{"v1.35.0-rc.1", 0, "v1.35.0"},
		{"v1.36.1-eks-1a2b3c", 0, "v1.36.1"},
		{"v1.37.9+k3s1", 0, "v1.37.2"},
		{"v1.39.0", 0, "v1.37.2"},
		{"v1.37.0", 35, "v1.35.4"},
		{"v1.35.1", 37, "v1.35.1"},
		{"v1.33.5", 36, "v1.34.0"},
	} {
		server, err := Parse(test.server)
		if got := Under(server, test.pinned).String(); err != nil || got != test.want {
			t.Errorf("under %s, pinned to %s: got %s and %v, want %s", test.server, test.pinned, got, err, test.want)
		}
	}
}

func TestOnlyAServedReleaseCanBePinned(t *testing.T) {
	for text, want := range map[string]Release{"1.34": 34, "v1.37": 37, "1.33": 0, "1.38": 0, "1.36.2": 0, "36": 0, "2.36": 0, "latest": 0} {
		if got, err := ParseRelease(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("%q: got %d and %v", text, got, err)
		}
	}
}

func TestTheFlagsPinAndLabelTheRelease(t *testing.T) {
	for _, test := range []struct{ label, pin, server, atStart, want, warning string }{
		{"false", "", "v1.36.3", "v1.34.3+keelson.", "v1.36.3+keelson.", ""},
		{"false", "1.35", "v1.37.2", "v1.35.4+keelson.", "v1.35.4+keelson.", ""},
		{"v1.35.2-gke.1", "", "v1.37.2", "v1.35.2-gke.1", "v1.35.2-gke.1", ""},
		{"v1.36.0-gke.1", "", "v1.35.4", "v1.36.0-gke.1", "v1.35.4+keelson.", ""},
		{"v1.36.0", "1.35", "v1.37.2", "v1.35.4+keelson.", "v1.35.4+keelson.", "--kubernetes-release is 1.35"},
		{"v1.33.0", "", "v1.37.2", "v1.34.3+keelson.", "v1.37.2+keelson.", "1.34 to 1.37"},
	} {
		var flags Flags
		server, err := Parse(test.server)
		if err != nil || flags.SetVersion(test.label) != nil || flags.SetPin(test.pin) != nil {
			t.Fatalf("%+v was refused", test)
		}
		current, warning := flags.Current()
		atStart := current.String()
		current.Follow(server)
		if !strings.HasPrefix(atStart, test.atStart) || !strings.HasPrefix(current.String(), test.want) ||
			!strings.Contains(warning, test.warning) || (warning == "") != (test.warning == "") {
			t.Errorf("%+v: got %s, then %s, and the warning %q", test, atStart, current, warning)
		}
	}
}

func TestOnlyAChangeWakesThoseWhoWait(t *testing.T) {
	current := NewCurrent(35)
	changed := current.Changed()
	for _, step := range []struct {
		release Release
		woken   bool
	}{{35, false}, {36, true}} {
		current.Follow(step.release.Tested())
		select {
		case <-changed:
			if !step.woken {
				t.Errorf("woken by %s", step.release)
			}
		default:
			if step.woken {
				t.Errorf("not woken by %s", step.release)
			}
		}
	}
}
