// Package cni owns the CNI calls that the runtime does not make: diagnosing a network that is not ready, CHECK, and
// reclaiming leaked addresses. Only the runtime runs ADD, and DEL of a sandbox that it knows.
package cni

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/containernetworking/cni/libcni"
	"google.golang.org/grpc"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/crio"
)

const (
	runtimeTimeout = 10 * time.Second
	// loopbackNetwork is containerd's name for the network that only brings lo up.
	loopbackNetwork = "cni-loopback"
)

// Runtime is the part of the CRI client that this package uses.
type Runtime interface {
	Status(ctx context.Context, in *rt.StatusRequest, opts ...grpc.CallOption) (*rt.StatusResponse, error)
	ListPodSandbox(ctx context.Context, in *rt.ListPodSandboxRequest, opts ...grpc.CallOption) (*rt.ListPodSandboxResponse, error)
	// CRIO returns nil for another runtime.
	CRIO(ctx context.Context) *crio.Config
}

// A Layout says where the runtime looks for CNI's files.
type Layout struct {
	ConfDir string
	BinDirs []string
	// Assumed is true if the runtime does not say, and these are the usual folders.
	Assumed bool

	// maxFiles is how many configurations the runtime uses, or 0 for all.
	maxFiles int
	// networks are those that the runtime has loaded, apart from the loopback.
	networks []*libcni.NetworkConfigList
	loopback bool
	// crio is true if networks and chosen are empty until withNetworks.
	crio bool
	// chosen is the one file that CRI-O uses, and defaultNetwork the name that it must have, if any.
	chosen, defaultNetwork string
	// overrun is how long the runtime may go on creating a sandbox after the call's deadline.
	overrun time.Duration
}

// Locate asks the runtime for its layout. It runs no plugin.
func Locate(ctx context.Context, runtime Runtime) (Layout, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	reply, err := runtime.Status(ctx, &rt.StatusRequest{Verbose: true})
	if err != nil {
		return Layout{}, fmt.Errorf("ask the runtime for its CNI folders: %w", err)
	}
	if config := runtime.CRIO(ctx); config != nil && config.NetworkDir != "" {
		return crioLayout(*config), nil
	}
	layout, err := parseLayout(reply.GetInfo()["cniconfig"])
	if err != nil {
		return Layout{}, fmt.Errorf("read cniconfig in the runtime's status: %w", err)
	}
	return layout, nil
}

// locateNetworks is Locate for a caller that needs the networks too.
func locateNetworks(ctx context.Context, runtime Runtime, versions *versionRunner) (Layout, error) {
	layout, err := Locate(ctx, runtime)
	if err != nil {
		return layout, err
	}
	return layout.withNetworks(ctx, versions)
}

// parseLayout reads the "cniconfig" entry of containerd's verbose status. CRI has no standard field for this.
func parseLayout(report string) (Layout, error) {
	if report == "" {
		return Layout{ConfDir: "/etc/cni/net.d", BinDirs: []string{"/opt/cni/bin", "/usr/libexec/cni"}, Assumed: true, maxFiles: 1}, nil
	}
	var config struct {
		PluginDirs       []string
		PluginConfDir    string
		PluginMaxConfNum int
		Networks         []struct {
			Config struct {
				Source  string
				Plugins []struct{ Source string }
			}
		}
	}
	if err := json.Unmarshal([]byte(report), &config); err != nil {
		return Layout{}, err
	}
	layout := Layout{ConfDir: config.PluginConfDir, BinDirs: config.PluginDirs, maxFiles: config.PluginMaxConfNum}
	for _, loaded := range config.Networks {
		network, err := libcni.NetworkConfFromBytes([]byte(loaded.Config.Source))
		if err != nil {
			return Layout{}, err
		}
		if network.Name == loopbackNetwork {
			layout.loopback = true
			continue
		}
		// The list's own text lacks the plugins that have files of their own.
		network.Plugins = nil
		for _, listed := range loaded.Config.Plugins {
			plugin, err := libcni.NetworkPluginConfFromBytes([]byte(listed.Source))
			if err != nil {
				return Layout{}, err
			}
			network.Plugins = append(network.Plugins, plugin)
		}
		layout.networks = append(layout.networks, network)
	}
	return layout, nil
}

// Files returns the configurations in the order in which the runtime considers them.
func (l Layout) Files() ([]string, error) {
	return libcni.ConfFiles(l.ConfDir, []string{".conf", ".conflist", ".json"})
}
