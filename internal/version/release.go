package version

import (
	"fmt"
	"sync"
)

// A Release is a minor release of Kubernetes: 37 is 1.37.
type Release int

// The range of releases that Keelson can behave as.
const (
	Oldest Release = 34
	Newest Release = 37
)

func (r Release) String() string { return fmt.Sprintf("1.%d", int(r)) }

// A Current holds the release that the process behaves as. It changes while the process runs, when the control plane
// is upgraded. A nil Current is always Newest.
type Current struct {
	mu      sync.Mutex
	release Release
	changed chan struct{}
}

// NewCurrent returns a Current that starts as release.
func NewCurrent(release Release) *Current { return &Current{release: release} }

// Release returns the release as it is now.
func (c *Current) Release() Release {
	if c == nil {
		return Newest
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.release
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
func (c *Current) Set(release Release) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if release != c.release && c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
	c.release = release
}
