package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestShownFlagsHaveTheValuesInEffectAndNoSecret(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", header+"maxPods: 3\nstaticPodURL: http://u:hidden@host/\n")
	c, _ := load(t, "--config", file, "--port=1", "--port=2", "--node-labels=a=b", "--node-labels=c=d",
		"--manifest-url-header=Authorization:hidden", "--storage-driver-password=hidden")
	for name, want := range map[string]string{
		"config": file, "max-pods": "3", "port": "2", "node-labels": "a=b,c=d", "anonymous-auth": "false", "manifest-url-header": "CLASSIFIED",
	} {
		if c.Flags[name] != want {
			t.Errorf("--%s: got %q, want %q", name, c.Flags[name], want)
		}
	}
	if all := fmt.Sprint(c.Flags); strings.Contains(all, "hidden") {
		t.Errorf("a secret is shown: %s", all)
	}
}

func TestTheLoggedConfigurationHasTheValuesInEffectAndNoSecret(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", header+"maxPods: 3\nstaticPodURL: http://u:hidden@host/\n")
	c, _ := load(t, "--config", file, "--max-pods=4", "--manifest-url-header=Authorization:hidden")
	text, err := c.ForLog()
	if err != nil || !strings.Contains(text, "maxPods: 4\n") || strings.Contains(text, "hidden") {
		t.Errorf("got %v and:\n%s", err, text)
	}
	if c.StaticPodURLHeader["Authorization"][0] != "hidden" {
		t.Error("the mask reached the configuration itself")
	}
}
