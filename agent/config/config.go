// Package config owns the kubelet half's settings: it reads the flags, the
// KubeletConfiguration and its drop-ins, fills in defaults, and validates them.
package config

import (
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"
	"k8s.io/utils/ptr"

	"keelson/internal/gates"
	"keelson/internal/version"
)

// BridgeNetwork is the value of --pod-network that turns the built-in pod network on.
const BridgeNetwork = "bridge"

// Config is every setting of the kubelet half, defaulted and validated.
type Config struct {
	// Each pointer field that stock defaults is non-nil. Unlike in stock, SerializeImagePulls is true only if it was
	// set explicitly. An empty ImageServiceEndpoint means ContainerRuntimeEndpoint.
	kubeletv1beta1.KubeletConfiguration

	// NodeName is the name of the Node, and Hostname its Hostname address.
	NodeName, Hostname string
	// NodeIPs holds --node-ip: at most one address of each family. A lone
	// unspecified address only says which family to prefer.
	NodeIPs []netip.Addr
	// NodeLabels are added to the Node when it is registered.
	NodeLabels map[string]string
	// ExternalCloudProvider leaves the Node's addresses to a cloud controller.
	ExternalCloudProvider bool
	// AllocatableIgnoresEviction means that the hard eviction thresholds are not subtracted from allocatable.
	AllocatableIgnoresEviction bool
	// Release is the release that the node behaves as, and Gates are featureGates over that release's defaults.
	Release *version.Current
	Gates   gates.Set
	// Flags holds the value of each flag, without secrets.
	Flags map[string]string
	// PinnedRelease is --kubernetes-release, or 0.
	PinnedRelease version.Release

	// Kubeconfig is empty on a node that runs static pods alone.
	Kubeconfig, BootstrapKubeconfig string
	RootDir, CertDir                string
	// LockFile is held while the daemon runs. With ExitOnLockContention, the daemon stops when another process opens it.
	LockFile             string
	ExitOnLockContention bool
	// RuntimeCgroup is the container runtime's cgroup, whose usage is reported.
	RuntimeCgroup string

	ImageCredentialProviderConfig, ImageCredentialProviderBinDir string

	// ProxyConfig and ProxyMode each turn the proxy half on.
	ProxyConfig, ProxyMode string
	// PodNetwork is BridgeNetwork, or empty if an add-on configures CNI.
	PodNetwork string
	// NetworkPolicy is --network-policy, or nil if that was not given.
	NetworkPolicy *bool
	// OfflineRestart keeps pods and what they need on disk, for a boot with no API server.
	OfflineRestart bool
	// DevicePluginTimeout, if positive, ends the wait of pods for a device plugin.
	DevicePluginTimeout metav1.Duration
	// EndpointRemovalTimeout bounds the time for which a terminating pod's signal waits for its removal from Services.
	EndpointRemovalTimeout metav1.Duration
}

// EnforcesNetworkPolicy is true by default with the built-in network, unless there is no API server to have policies.
func (c *Config) EnforcesNetworkPolicy() bool {
	return ptr.Deref(c.NetworkPolicy, c.PodNetwork == BridgeNetwork && c.Kubeconfig != "")
}
