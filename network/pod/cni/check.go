package cni

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
)

const checkTimeout = 10 * time.Second

// ErrUnchecked means that CHECK could not be run, which says nothing about the sandbox's network.
var ErrUnchecked = errors.New("CNI CHECK was not run")

// Check asks the plugins whether a running sandbox's network is still as they made it.
// It changes nothing, and takes at most ten seconds.
func Check(ctx context.Context, runtime Runtime, sandboxID string) error {
	return check(ctx, runtime, stateDir, sandboxID)
}

func check(ctx context.Context, runtime Runtime, state, sandboxID string) error {
	if sandboxID == "" { // libcni would take it for all sandboxes
		return fmt.Errorf("%w: there is no sandbox", ErrUnchecked)
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	layout, err := locateNetworks(ctx, runtime, &versionRunner{})
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnchecked, err)
	}
	plugins := layout.plugins(state)
	attachments, err := plugins.GetCachedAttachments(sandboxID)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrUnchecked, err)
	}
	checked, reason := false, state+" has no record of the sandbox"
	for _, attachment := range attachments {
		if attachment.Network == loopbackNetwork {
			continue
		}
		network, arguments := asAdded(attachment, layout.network(attachment.Network))
		if len(network.Plugins) == 0 || network.DisableCheck {
			reason = fmt.Sprintf("network %q is gone or sets disableCheck", attachment.Network)
		} else if err := plugins.CheckNetworkList(ctx, withoutUnusedBandwidth(network, arguments), arguments); errors.Is(err, libcni.ErrorCheckNotSupp) {
			reason = fmt.Sprintf("network %q has cniVersion %q, and CHECK came with 0.4.0", network.Name, network.CNIVersion)
		} else if _, fromPlugin := errors.AsType[*types.Error](err); fromPlugin {
			return fmt.Errorf("CNI CHECK of %s on network %q: %w", attachment.IfName, network.Name, err)
		} else if err != nil {
			// A plugin's crash or timeout does not show that the sandbox's network is broken.
			return fmt.Errorf("%w: network %q: %w", ErrUnchecked, network.Name, err)
		} else {
			checked = true
		}
	}
	if !checked {
		return fmt.Errorf("%w: %s", ErrUnchecked, reason)
	}
	return nil
}

// withoutUnusedBandwidth leaves out the bandwidth plugin if it has set no limit, since its CHECK then crashes in
// version 1.1.1.
func withoutUnusedBandwidth(network *libcni.NetworkConfigList, arguments *libcni.RuntimeConf) *libcni.NetworkConfigList {
	rest := *network
	rest.Plugins = slices.DeleteFunc(slices.Clone(network.Plugins), func(p *libcni.PluginConfig) bool {
		return p.Network.Type == "bandwidth" && arguments.CapabilityArgs["bandwidth"] == nil && !bytes.Contains(p.Bytes, []byte(`gressRate"`))
	})
	return &rest
}

// network returns the loaded network of that name, or one without plugins.
func (l Layout) network(name string) *libcni.NetworkConfigList {
	for _, network := range l.networks {
		if network.Name == name {
			return network
		}
	}
	return &libcni.NetworkConfigList{Name: name}
}
