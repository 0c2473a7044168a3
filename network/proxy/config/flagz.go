package config

import (
	"net/url"

	"github.com/spf13/pflag"
)

// parseAndShow parses the flags, and returns their values for /flagz, whose port has no authentication.
func parseAndShow(flags *pflag.FlagSet, args []string) (map[string]string, error) {
	given, shown := map[string]string{}, map[string]string{}
	err := flags.ParseAll(args, func(flag *pflag.Flag, text string) error {
		given[flag.Name] = text
		return flags.Set(flag.Name, text)
	})
	flags.VisitAll(func(flag *pflag.Flag) {
		// A flag that is a function keeps no value.
		if shown[flag.Name] = flag.Value.String(); shown[flag.Name] == "" {
			shown[flag.Name] = given[flag.Name]
		}
	})
	if master, err := url.Parse(shown["master"]); err != nil || master.User != nil || master.Opaque != "" || master.RawQuery != "" {
		shown["master"] = "CLASSIFIED"
	}
	return shown, err
}
