package config

import (
	"cmp"
	"strconv"
	"strings"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"
)

// secretFlags may hold credentials. A URL can have them in its user or its query.
var secretFlags = map[string]bool{"manifest-url": true, "manifest-url-header": true, "storage-driver-password": true}

// Shown returns a copy of the KubeletConfiguration in effect. With masked, it hides the fields that may hold credentials.
func (c *Config) Shown(masked bool) *kubeletv1beta1.KubeletConfiguration {
	shown := c.DeepCopy()
	shown.APIVersion, shown.Kind = kubeletv1beta1.SchemeGroupVersion.String(), "KubeletConfiguration"
	if !masked {
		return shown
	}
	if shown.StaticPodURL != "" {
		shown.StaticPodURL = "<masked>"
	}
	for name := range shown.StaticPodURLHeader {
		shown.StaticPodURLHeader[name] = []string{"<masked>"}
	}
	return shown
}

// ForLog returns the masked configuration as YAML.
func (c *Config) ForLog() (string, error) {
	text, err := yaml.Marshal(c.Shown(true))
	return string(text), err
}

// shownFlags returns each flag for /flagz: the value in effect, or for a list or a map the text that was given.
func (l *loader) shownFlags(c *Config) map[string]string {
	shown, zero := map[string]string{}, map[string]string{boolKind: "false", "int": "0", "duration": "0s"}
	for _, f := range l.flags(c) {
		shown[f.name] = cmp.Or(f.value.initial, strings.Join(l.given[f.name], ","), zero[f.value.kind])
		if secretFlags[f.name] && shown[f.name] != "" {
			shown[f.name] = "CLASSIFIED"
		}
	}
	shown["network-policy"] = strconv.FormatBool(c.EnforcesNetworkPolicy())
	return shown
}
