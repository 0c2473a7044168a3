package bridge

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"keelson/internal/atomicfile"
	"keelson/network/pod/cni"
)

const configFile, networkName = "10-keelson.conflist", "keelson"

// conflist takes the network's name, the MTU, the ranges and any further plugins. forceAddress replaces the bridge's
// address if the Node is registered again with another range. The runtime brings up a pod's loopback itself.
const conflist = `{"cniVersion": "1.0.0", "name": %q, "plugins": [
	{"type": "bridge", "bridge": "cni0", "mtu": %d, "isDefaultGateway": true, "forceAddress": true, "hairpinMode": true,
		"ipam": {"type": "host-local", "ranges": [%s]}},
	{"type": "portmap", "capabilities": {"portMappings": true}}%s]}
`

func writeConfig(layout cni.Layout, own []netip.Prefix, mtu int) error {
	// A runtime calls the network ready as soon as it has a file, and then fails every pod.
	for _, name := range []string{"bridge", "host-local", "portmap"} {
		if err := layout.Require(name); err != nil {
			return fmt.Errorf("%w: install the standard CNI plugins", err)
		}
	}
	var ranges []string
	for _, prefix := range own {
		ranges = append(ranges, fmt.Sprintf(`[{"subnet": %q}]`, prefix))
	}
	bandwidth := ""
	if layout.Require("bandwidth") == nil {
		bandwidth = `, {"type": "bandwidth", "capabilities": {"bandwidth": true}}`
	}
	var text bytes.Buffer
	if err := json.Indent(&text, fmt.Appendf(nil, conflist, networkName, mtu, strings.Join(ranges, ","), bandwidth), "", "  "); err != nil {
		return err
	}
	path := filepath.Join(layout.ConfDir, configFile)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, text.Bytes()) {
		return nil
	}
	if err := os.MkdirAll(layout.ConfDir, 0o755); err != nil {
		return err
	}
	if err := atomicfile.Write(path, text.Bytes(), 0o644); err != nil {
		return err
	}
	slog.Info("Wrote the pod network's CNI configuration", "file", path, "cidrs", own, "mtu", mtu, "usualFolderAssumed", layout.Assumed)
	return nil
}
