// Package version owns the version that Keelson reports.
package version

const (
	// Kubernetes is the release whose node behaviour Keelson implements.
	Kubernetes = "v1.34.3"
	// Keelson is Keelson's own release.
	Keelson = "0.1.0"
)

// String returns both as one semantic version, which the skew checks of kubeadm
// and the control plane read as the Kubernetes release.
func String() string { return Kubernetes + "+keelson." + Keelson }
