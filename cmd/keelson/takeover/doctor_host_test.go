package takeover

import "testing"

func TestOnlyAnOldSystemdIsRefused(t *testing.T) {
	for banner, served := range map[string]bool{
		"systemd 219\n+PAM +AUDIT +SELINUX":      false,
		"systemd 249 (249.11-0ubuntu3.12)\n+PAM": true,
		"systemd 252 (252.23-2.amzn2023)\n+PAM":  true,
		"":                                       true,
	} {
		if err := checkSystemdVersion(banner); (err == nil) != served {
			t.Errorf("%q: %v", banner, err)
		}
	}
}
