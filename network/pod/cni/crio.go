package cni

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"keelson/internal/crio"
)

// crioOverrun is how long CRI-O may keep a sandbox unlisted after its call has timed out: it gives the plugins five
// more minutes, and then keeps the sandbox for up to two, in case the call is repeated.
const crioOverrun = 7 * time.Minute

// crioLayout finds the network that CRI-O gives to pods. CRI-O skips a file that does not parse, or whose plugins are
// missing or do not speak its version.
func crioLayout(ctx context.Context, config crio.Config) Layout {
	l := Layout{ConfDir: filepath.Clean(config.NetworkDir), BinDirs: config.PluginDirs, defaultNetwork: config.DefaultNetwork, overrun: crioOverrun}
	files, _ := l.Files() // the diagnosis names what cannot be read
	for _, file := range files {
		network, err := load(file)
		if err != nil || l.defaultNetwork != "" && network.Name != l.defaultNetwork {
			continue
		}
		if _, err := l.plugins(stateDir).ValidateNetworkList(ctx, network); err == nil {
			l.chosen, l.networks = file, append(l.networks, network)
			break
		}
	}
	return l
}

// missingDefault returns a fault if CRI-O is told to use one network, and has not found it.
func (l Layout) missingDefault() []string {
	if l.defaultNetwork == "" || l.chosen != "" {
		return nil
	}
	return []string{fmt.Sprintf("CRI-O's cni_default_network is %q, and no usable file in %s has that name", l.defaultNetwork, l.ConfDir)}
}
