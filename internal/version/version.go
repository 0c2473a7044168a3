// Package version owns the version that Keelson reports.
package version

import (
	"cmp"
	"fmt"
	"runtime"
	"strconv"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"
)

const (
	// Kubernetes is the release whose node behaviour Keelson implements.
	Kubernetes = "v1.34.3"
	// Keelson is Keelson's own release.
	Keelson = "0.1.0"
)

// String returns both as one semantic version, which the skew checks of kubeadm
// and the control plane read as the Kubernetes release.
func String() string { return Kubernetes + "+keelson." + Keelson }

// A Flag is the value of --version. As in stock, it either asks for the version to be printed or, with a value such as
// v1.34.3-gke.1, overrides the version that is reported.
type Flag struct {
	print, raw bool
	given      string
}

// Set is part of pflag.Value.
func (f *Flag) Set(text string) (err error) {
	f.print, f.raw = text == "raw", text == "raw"
	switch {
	case f.raw:
	case strings.HasPrefix(text, "v"):
		_, err = utilversion.ParseSemantic(text)
		f.given = text
	default:
		f.print, err = strconv.ParseBool(text)
	}
	return err
}

func (f *Flag) String() string { return "" }

// Type is part of pflag.Value.
func (f *Flag) Type() string { return "version" }

// Reported returns the version to report. An override from another minor release is ignored with a warning, because it
// would mislead the skew checks of kubeadm and the control plane.
func (f *Flag) Reported() (text, warning string) {
	if f.given != "" && !strings.HasPrefix(f.given, Kubernetes[:strings.LastIndexByte(Kubernetes, '.')+1]) {
		return String(), fmt.Sprintf("--version=%s is ignored: Keelson behaves as %s", f.given, Kubernetes)
	}
	return cmp.Or(f.given, String()), ""
}

// Output returns the line to print instead of running, or "". kubeadm parses it.
func (f *Flag) Output() string {
	reported, _ := f.Reported()
	switch release := strings.Split(Kubernetes[1:], "."); {
	case f.raw:
		return fmt.Sprintf("%#v", version.Info{
			Major: release[0], Minor: release[1], GitVersion: reported,
			GoVersion: runtime.Version(), Compiler: runtime.Compiler, Platform: runtime.GOOS + "/" + runtime.GOARCH,
		})
	case f.print:
		return "Kubernetes " + reported
	}
	return ""
}
