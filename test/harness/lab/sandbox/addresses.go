package sandbox

import "fmt"

// Every instance uses the same addresses, which exist only inside its own namespaces.
const (
	HubIP        = "172.30.0.1"
	APIServer    = "https://" + HubIP + ":6443"
	RegistryPort = 5000
	ServiceCIDR  = "10.96.0.0/16"
	MaxNodes     = 32
)

// NodeIP returns the address of a node. Nodes count from 1.
func NodeIP(number int) string { return fmt.Sprintf("172.30.0.%d", 10+number) }

// PodCIDR returns the range of a node's pods.
func PodCIDR(number int) string { return fmt.Sprintf("10.244.%d.0/24", number) }
