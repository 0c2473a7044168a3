package config

import (
	"errors"
	"fmt"
)

// A gap is a setting that Keelson knows and does not honour.
type gap struct {
	field string
	// set says whether this node asks for it.
	set      bool
	severity severity
	// effect tells the operator what happens instead.
	effect string
}

type severity int

const (
	warning severity = iota
	// refusal is for a setting that protects something or changes what pods get:
	// to run without it would be worse than not to start.
	refusal
)

// gaps is the whole list of such settings.
func gaps(c *Config) []gap {
	text, json := c.Logging.Options.Text, c.Logging.Options.JSON

	return []gap{
		{"memoryReservationPolicy", c.MemoryReservationPolicy != "" && c.MemoryReservationPolicy != "None", refusal, "memory requests would not be protected from reclaim"},
		{"systemCgroups", c.SystemCgroups != "", warning, "no process is moved"},

		{"tlsCurvePreferences", len(c.TLSCurvePreferences) > 0, refusal, "Go's default curves would be offered"},
		{"defaultPodSysctls", len(c.DefaultPodSysctls) > 0, refusal, "pods would run without these sysctls"},
		{"runOnce", c.RunOnce, refusal, "stock 1.34 has no such mode either"},

		{"enableSystemLogQuery", c.EnableSystemLogQuery != nil && *c.EnableSystemLogQuery, warning, "the journal cannot be queried through /logs"},
		{"logging.vmodule", len(c.Logging.VModule) > 0, warning, "one verbosity holds for all code"},
		{"logging.options", text.SplitStream || json.SplitStream, warning, "every log line goes to standard error, unbuffered"},
	}
}

// nameUnsupported warns of each gap that c asks for, or refuses it.
func (l *loader) nameUnsupported(c *Config) error {
	var refusals []error
	for _, g := range gaps(c) {
		switch {
		case !g.set:
		case g.severity == refusal:
			refusals = append(refusals, fmt.Errorf("%s: not supported: %s", l.locate(g.field), g.effect))
		default:
			l.warn("%s: not honoured: %s", l.locate(g.field), g.effect)
		}
	}
	return errors.Join(refusals...)
}
