package bridge

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"

	"keelson/internal/atomicfile"
	"keelson/network/pod/cni"
)

const configFile, networkName = "10-keelson.conflist", "keelson"

type plugin struct {
	Type             string          `json:"type"`
	Bridge           string          `json:"bridge,omitempty"`
	MTU              int             `json:"mtu,omitempty"`
	IsDefaultGateway bool            `json:"isDefaultGateway,omitempty"`
	ForceAddress     bool            `json:"forceAddress,omitempty"`
	HairpinMode      bool            `json:"hairpinMode,omitempty"`
	IPAM             *ipam           `json:"ipam,omitempty"`
	Capabilities     map[string]bool `json:"capabilities,omitempty"`
}

type ipam struct {
	Type   string           `json:"type"`
	Ranges [][]addressRange `json:"ranges"`
}

type addressRange struct {
	Subnet netip.Prefix `json:"subnet"`
}

// config returns the file's text. The runtime brings up a pod's loopback itself.
func config(own []netip.Prefix, mtu int, bandwidth bool) ([]byte, error) {
	addresses := &ipam{Type: "host-local"}
	for _, prefix := range own {
		addresses.Ranges = append(addresses.Ranges, []addressRange{{prefix}})
	}
	plugins := []plugin{
		// ForceAddress replaces the bridge's address if the Node is registered again with another range.
		{Type: "bridge", Bridge: "cni0", MTU: mtu, IsDefaultGateway: true, ForceAddress: true, HairpinMode: true, IPAM: addresses},
		{Type: "portmap", Capabilities: map[string]bool{"portMappings": true}},
	}
	if bandwidth {
		plugins = append(plugins, plugin{Type: "bandwidth", Capabilities: map[string]bool{"bandwidth": true}})
	}
	text, err := json.MarshalIndent(struct {
		CNIVersion string   `json:"cniVersion"`
		Name       string   `json:"name"`
		Plugins    []plugin `json:"plugins"`
	}{"1.0.0", networkName, plugins}, "", "  ")
	return append(text, '\n'), err
}

func writeConfig(layout cni.Layout, own []netip.Prefix, mtu int) error {
	// A runtime calls the network ready as soon as it has a file, and then fails every pod.
	for _, name := range []string{"bridge", "host-local", "portmap"} {
		if _, err := layout.Find(name); err != nil {
			return fmt.Errorf("%w: install the standard CNI plugins", err)
		}
	}
	_, noBandwidth := layout.Find("bandwidth")
	text, err := config(own, mtu, noBandwidth == nil)
	if err != nil {
		return err
	}
	path := filepath.Join(layout.ConfDir, configFile)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, text) {
		return nil
	}
	if err := os.MkdirAll(layout.ConfDir, 0o755); err != nil {
		return err
	}
	if err := atomicfile.Write(path, text, 0o644); err != nil {
		return err
	}
	slog.Info("Wrote the pod network's CNI configuration", "file", path, "cidrs", own, "mtu", mtu, "usualFolderAssumed", layout.Assumed)
	return nil
}
