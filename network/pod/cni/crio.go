package cni

import (
	"context"
	"fmt"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/libcni"

	"keelson/internal/crio"
)

// crioOverrun is how long CRI-O may keep a sandbox unlisted after its call has timed out: it gives the plugins five
// more minutes, and then keeps the sandbox for up to two, in case the call is repeated.
const crioOverrun = 7 * time.Minute

func crioLayout(config crio.Config) Layout {
	return Layout{ConfDir: filepath.Clean(config.NetworkDir), BinDirs: config.PluginDirs, crio: true, defaultNetwork: config.DefaultNetwork, overrun: crioOverrun}
}

// withNetworks adds the network that CRI-O gives to pods, which it does not report. CRI-O skips a file that does not
// parse, or whose plugins are missing or do not speak its version. Another runtime's layout is returned as it is.
func (l Layout) withNetworks(ctx context.Context, versions *versionRunner) (Layout, error) {
	if !l.crio {
		return l, nil
	}
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	files, _ := l.Files() // the diagnosis names what cannot be read
	for _, file := range files {
		network, err := load(file)
		if err != nil || l.defaultNetwork != "" && network.Name != l.defaultNetwork {
			continue
		}
		if _, err := libcni.NewCNIConfig(l.BinDirs, versions).ValidateNetworkList(ctx, network); err == nil {
			l.chosen, l.networks = file, []*libcni.NetworkConfigList{network}
			break
		} else if ctx.Err() != nil {
			return l, fmt.Errorf("ask the plugins of %s for their versions: %w", file, ctx.Err())
		}
	}
	return l, nil
}

// missingDefault returns a fault if CRI-O is told to use one network, and has not found it.
func (l Layout) missingDefault() []string {
	if l.defaultNetwork == "" || l.chosen != "" {
		return nil
	}
	return []string{fmt.Sprintf("CRI-O's cni_default_network is %q, and no usable file in %s has that name", l.defaultNetwork, l.ConfDir)}
}
