// Package version owns Keelson's own version, and the version of Kubernetes that it behaves as and reports.
package version

// Keelson is Keelson's own release.
const Keelson = "0.1.0"
