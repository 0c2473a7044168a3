package config

import (
	"cmp"
	"strings"

	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"sigs.k8s.io/yaml"
)

// secretFlags may hold credentials. A URL can have them in its user or its query.
var secretFlags = map[string]bool{"manifest-url": true, "manifest-url-header": true, "storage-driver-password": true}

// ForLog returns the KubeletConfiguration in effect as YAML, without the fields that may hold credentials.
func (c *Config) ForLog() (string, error) {
	shown := c.DeepCopy()
	shown.APIVersion, shown.Kind = kubeletv1beta1.SchemeGroupVersion.String(), "KubeletConfiguration"
	if shown.StaticPodURL != "" {
		shown.StaticPodURL = "<masked>"
	}
	for name := range shown.StaticPodURLHeader {
		shown.StaticPodURLHeader[name] = []string{"<masked>"}
	}
	text, err := yaml.Marshal(shown)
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
	return shown
}
