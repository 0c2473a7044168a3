package proxy

import (
	"fmt"
	"io"

	"github.com/spf13/pflag"
)

// subcommandFlags are the flags of a subcommand that takes no arguments.
type subcommandFlags struct {
	*pflag.FlagSet
	summary string
	help    *bool
}

func newFlags(name, summary string) subcommandFlags {
	flags := pflag.NewFlagSet(name, pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	return subcommandFlags{flags, summary, flags.BoolP("help", "h", false, "print this text, and exit")}
}

// parse reports whether the subcommand is over: it failed, or printed its help.
func (f subcommandFlags) parse(args []string, out io.Writer) (done bool, err error) {
	switch err := f.Parse(args); {
	case err != nil:
		return true, fmt.Errorf("%s: %w", f.Name(), err)
	case f.NArg() > 0:
		return true, fmt.Errorf("%s: unexpected argument %q", f.Name(), f.Arg(0))
	case *f.help:
		_, err := fmt.Fprintf(out, "Usage: keelson %s [flags]\n\n%s\n\n%s", f.Name(), f.summary, f.FlagUsages())
		return true, err
	}
	return false, nil
}
