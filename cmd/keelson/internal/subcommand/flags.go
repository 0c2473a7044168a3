// Package subcommand owns the flag parsing that keelson's subcommands share.
package subcommand

import (
	"fmt"
	"io"

	"github.com/spf13/pflag"
)

// NewFlagSet returns a flag set that returns its errors and prints nothing itself.
func NewFlagSet(name string) *pflag.FlagSet {
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.Usage = func() {}
	return flags
}

// Parse adds --help to the flags of a subcommand that takes no arguments, and parses args. It reports done if the
// subcommand must not run: args are wrong, or the help was printed.
func Parse(flags *pflag.FlagSet, summary string, args []string, out io.Writer) (done bool, err error) {
	help := flags.BoolP("help", "h", false, "print this text, and exit")
	switch err := flags.Parse(args); {
	case err != nil:
		return true, fmt.Errorf("%s: %w", flags.Name(), err)
	case flags.NArg() > 0:
		return true, fmt.Errorf("%s: unexpected argument %q", flags.Name(), flags.Arg(0))
	case *help:
		_, err := fmt.Fprintf(out, "Usage: keelson %s [flags]\n\n%s\n\n%s", flags.Name(), summary, flags.FlagUsages())
		return true, err
	}
	return false, nil
}
