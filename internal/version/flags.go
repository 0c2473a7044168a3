package version

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
)

// PinUsage is the help text of --kubernetes-release.
const PinUsage = "the release to behave as, such as 1.36, if the API server is not older; by default, the API server's"

// Flags holds --version and --kubernetes-release. As in stock, --version either asks for the version to be printed or,
// with a value such as v1.34.3-gke.1, overrides the version that is reported.
type Flags struct {
	print, raw bool
	label      string
	labelled   Release
	pinned     Release
}

// SetVersion takes the value of --version.
func (f *Flags) SetVersion(text string) (err error) {
	f.print, f.raw = text == "raw", text == "raw"
	switch {
	case f.raw:
	case strings.HasPrefix(text, "v"):
		if _, err := utilversion.ParseSemantic(text); err != nil {
			return err
		}
		parsed, _ := Parse(text) // Current warns of a version that Keelson does not serve.
		f.label, f.labelled = text, parsed.Release
	default:
		f.print, err = strconv.ParseBool(text)
	}
	return err
}

// SetPin takes the value of --kubernetes-release.
func (f *Flags) SetPin(text string) (err error) {
	f.pinned = 0
	if text != "" {
		f.pinned, err = ParseRelease(text)
	}
	return err
}

// Pinned returns the value of --kubernetes-release, or 0.
func (f *Flags) Pinned() Release { return f.pinned }

// Current returns the version to start as, until an API server answers. An override pins its release, since any other
// would make it false.
func (f *Flags) Current() (_ *Current, warning string) {
	c := &Current{pinned: f.pinned}
	switch {
	case f.label == "":
	case !f.labelled.served():
		warning = fmt.Sprintf("--version=%s is ignored: Keelson behaves as %s to %s", f.label, Oldest, Newest)
	case f.pinned != 0 && f.pinned != f.labelled:
		warning = fmt.Sprintf("--version=%s is ignored: --kubernetes-release is %s", f.label, f.pinned)
	default:
		c.pinned, c.label = f.labelled, f.label
	}
	c.version = cmp.Or(c.pinned, Oldest).Tested()
	return c, warning
}

// Output returns the line to print instead of running, or "". kubeadm parses it.
func (f *Flags) Output(c *Current) string {
	switch {
	case f.raw:
		return fmt.Sprintf("%#v", c.Info())
	case f.print:
		return "Kubernetes " + c.String()
	}
	return ""
}
