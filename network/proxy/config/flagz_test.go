package config

import "testing"

func TestShownFlagsHoldNoSecret(t *testing.T) {
	for master, want := range map[string]string{"https://api:6443": "https://api:6443", "https://u:p@api": "CLASSIFIED", "u:p@api": "CLASSIFIED"} {
		command, err := Parse([]string{"--master", master, "-v=4", "--conntrack-min=5"})
		if err != nil {
			t.Fatal(err)
		}
		if f := command.Flags; f["master"] != want || f["v"] != "4" || f["conntrack-min"] != "5" || f["profiling"] != "false" {
			t.Errorf("got %v", f)
		}
	}
}
