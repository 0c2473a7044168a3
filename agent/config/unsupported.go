package config

import (
	"errors"
	"fmt"
)

// An unsupportedSetting is a setting that Keelson parses but does not implement.
type unsupportedSetting struct {
	field string
	// set is true if this node's configuration uses it.
	set bool
	// fatal is for a setting that protects something or changes what pods get, so that running without it would be
	// worse than not starting. The others cause a warning.
	fatal bool
	// effect tells the operator what happens instead.
	effect string
}

func unsupportedSettings(c *Config) []unsupportedSetting {
	const fatal, warning = true, false
	text, json := c.Logging.Options.Text, c.Logging.Options.JSON
	return []unsupportedSetting{
		{"systemCgroups", c.SystemCgroups != "", warning, "no process is moved"},

		{"runOnce", c.RunOnce, fatal, "stock has no such mode either"},

		{"logging.vmodule", len(c.Logging.VModule) > 0, warning, "one verbosity holds for all code"},
		{"logging.options", text.SplitStream || json.SplitStream, warning, "every log line goes to standard error, unbuffered"},
	}
}

// checkUnsupported warns about, or rejects, each unsupported setting that c uses.
func (l *loader) checkUnsupported(c *Config) error {
	var errs []error
	for _, s := range unsupportedSettings(c) {
		switch {
		case !s.set:
		case s.fatal:
			errs = append(errs, fmt.Errorf("%s: not supported: %s", l.locate(s.field), s.effect))
		default:
			l.warn("%s: not honoured: %s", l.locate(s.field), s.effect)
		}
	}
	return errors.Join(errs...)
}
