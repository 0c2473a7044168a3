package config

import (
	"cmp"
	"strings"
)

// secretFlags may hold credentials. A URL can have them in its user or its query.
var secretFlags = map[string]bool{"manifest-url": true, "manifest-url-header": true, "storage-driver-password": true}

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
