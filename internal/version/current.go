package version

import (
	"runtime"
	"strconv"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/version"
)

// A Current holds the version that the process behaves as. It changes while the process runs, when the control plane
// is upgraded. A nil Current is always Newest.
type Current struct {
	pinned Release
	// label is reported in place of Keelson's own version, while the release is the pinned one.
	label string

	mu      sync.Mutex
	version Kubernetes
	changed chan struct{}
}

// NewCurrent returns a Current that starts as release, and is not pinned.
func NewCurrent(release Release) *Current { return &Current{version: release.Tested()} }

// Version returns the version as it is now.
func (c *Current) Version() Kubernetes {
	if c == nil {
		return Newest.Tested()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.version
}

// Release returns the release as it is now.
func (c *Current) Release() Release { return c.Version().Release }

// Pinned returns the release that the operator chose, or 0.
func (c *Current) Pinned() Release {
	if c == nil {
		return 0
	}
	return c.pinned
}

// Changed returns a channel that the next change closes. Call it before reading the release.
func (c *Current) Changed() <-chan struct{} {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.changed == nil {
		c.changed = make(chan struct{})
	}
	return c.changed
}

// Set changes the release.
func (c *Current) Set(release Release) { c.Follow(release.Tested()) }

// Follow changes the version to the one for an API server.
func (c *Current) Follow(server Kubernetes) {
	next := Under(server, c.pinned)
	c.mu.Lock()
	defer c.mu.Unlock()
	if next != c.version && c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
	c.version = next
}

// String returns the version to report. Keelson's own is build metadata in it, so the skew checks of kubeadm and the
// control plane read it as the Kubernetes version.
func (c *Current) String() string { return c.Info().GitVersion }

// Info returns the version in the form that Kubernetes's programs print.
func (c *Current) Info() version.Info {
	now := c.Version()
	info := version.Info{
		Major: "1", Minor: strconv.Itoa(int(now.Release)), GitVersion: now.String() + "+keelson." + Keelson,
		GoVersion: runtime.Version(), Compiler: runtime.Compiler, Platform: runtime.GOOS + "/" + runtime.GOARCH,
	}
	if c.Pinned() == now.Release && c.label != "" {
		info.GitVersion = c.label
	}
	return info
}

// BuildInfo returns the series kubernetes_build_info, whose labels follow the version.
func (c *Current) BuildInfo() prometheus.Collector {
	desc := prometheus.NewDesc("kubernetes_build_info", "Always 1, with the version that Keelson behaves as.",
		[]string{"major", "minor", "git_version", "go_version", "compiler", "platform"},
		prometheus.Labels{"git_commit": "", "git_tree_state": "", "build_date": ""})
	return prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		i := c.Info()
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, 1, i.Major, i.Minor, i.GitVersion, i.GoVersion, i.Compiler, i.Platform)
	})
}
