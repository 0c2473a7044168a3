package config

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/pflag"

	"keelson/internal/follower"
	"keelson/internal/gates"
	"keelson/internal/version"
)

// ErrHelp is Load's error for --help.
var ErrHelp = pflag.ErrHelp

// A VersionRequest is Load's error for --version. It holds the line to print.
type VersionRequest struct{ Line string }

func (VersionRequest) Error() string { return "version requested" }

// A loader holds what is needed only while the settings are read.
type loader struct {
	file, dropInDir string
	version         version.Flags
	help            bool
	// origins maps a field's dotted path to the file or flag that last set it.
	origins  map[string]string
	warnings []string
	// given has the texts of each flag on the command line.
	given map[string][]string
}

// Load reads the settings: defaults, then --config, then --config-dir in name order, then the other flags. The warnings
// name the settings that are set but have no effect.
func Load(args []string) (c *Config, warnings []string, err error) {
	// The flags name the files and also override them, so they are read twice.
	first := &loader{origins: map[string]string{}}
	c = Default()
	if err := first.parseFlags(c, args); err != nil {
		return nil, nil, err
	}
	if first.help {
		return nil, nil, ErrHelp
	}
	l := &loader{origins: map[string]string{}}
	release := l.startingRelease(&first.version, c.RootDir)
	if line := first.version.Output(release); line != "" {
		return nil, nil, VersionRequest{line}
	}
	c = Default()
	if c.KubeletConfiguration, err = l.readFiles(first.file, first.dropInDir); err != nil {
		return nil, nil, err
	}
	if err := l.parseFlags(c, args); err != nil {
		return nil, nil, err
	}
	if err := c.complete(); err != nil {
		return nil, nil, err
	}
	c.Release, c.PinnedRelease = release, l.version.Pinned()
	c.Gates = gates.Set{Given: c.FeatureGates, Current: c.Release}
	l.applyGates(c)
	if err := errors.Join(l.validate(c), l.checkUnsupported(c), l.checkGates(c)); err != nil {
		return nil, nil, err
	}
	if l.file == "" {
		l.warn("no --config: unlike stock, anonymous access, AlwaysAllow and the read-only port stay off unless they are set")
	}
	c.Flags = l.shownFlags(c)
	return c, l.warnings, nil
}

// startingRelease returns the release that holds until the API server answers: the one that the node last had, or else
// the pinned or the oldest one.
func (l *loader) startingRelease(flags *version.Flags, rootDir string) *version.Current {
	release, warning := flags.Current()
	if warning != "" {
		l.warn("%s", warning)
	}
	if err := follower.Restore(rootDir, release); err != nil {
		l.warn("behaving as %s until the API server answers: %v", release.Release(), err)
	}
	return release
}

// complete fills in the settings that depend on the host.
func (c *Config) complete() (err error) {
	if c.Hostname == "" {
		if c.Hostname, err = os.Hostname(); err != nil {
			return fmt.Errorf("read the host name: %w", err)
		}
	}
	c.Hostname = strings.ToLower(strings.TrimSpace(c.Hostname))
	c.NodeName = c.Hostname
	// Only a flag can make it empty, which selects client-go's default.
	c.ContentType = cmp.Or(c.ContentType, "application/json")
	if c.RootDir == "" {
		return errors.New("--root-dir: must not be empty")
	}
	// Paths under it are passed to the runtime, which has a different working directory.
	c.RootDir, err = filepath.Abs(c.RootDir)
	return err
}

func (l *loader) parseFlags(c *Config, args []string) error {
	set := l.flagSet(c)
	l.given = map[string][]string{}
	if err := set.Parse(args); err != nil {
		return err
	}
	if set.NArg() > 0 {
		return fmt.Errorf("unknown command or argument %q", set.Arg(0))
	}
	return nil
}

func (l *loader) flagSet(c *Config) *pflag.FlagSet {
	set := pflag.NewFlagSet("keelson", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.Usage = func() {}
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
	})
	for _, f := range l.flags(c) {
		v := f.value
		v.set = func(text string) error {
			l.given[f.name] = append(l.given[f.name], text)
			switch f.help {
			case ignored:
				l.warn("--%s is ignored", f.name)
			case "":
				l.origins[f.field] = "--" + f.name
			}
			return f.value.set(text)
		}
		help, short := f.help, ""
		if help == "" {
			help = "sets " + f.field
		}
		if f.name == "v" || f.name == "help" {
			short = f.name[:1]
		}
		if added := set.VarPF(v, f.name, short, help); v.kind == boolKind {
			added.NoOptDefVal = "true"
		}
	}
	return set
}

// FlagUsage describes every flag, one to a line.
func FlagUsage() string { return new(loader).flagSet(Default()).FlagUsages() }

func (l *loader) warn(format string, args ...any) {
	l.warnings = append(l.warnings, fmt.Sprintf(format, args...))
}

// locate prefixes a field with the file or flag that set it, if one did.
func (l *loader) locate(field string) string {
	if origin, ok := l.origins[field]; ok {
		return origin + ": " + field
	}
	// A flag sets a whole map, whose keys may hold dots.
	if whole, _, _ := strings.Cut(field, "."); strings.HasPrefix(l.origins[whole], "--") {
		return l.origins[whole] + ": " + field
	}
	return field
}
