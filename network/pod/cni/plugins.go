package cni

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
)

// stateDir holds libcni's record of each attachment, and host-local's leases.
const stateDir = "/var/lib/cni"

// Require returns an error unless a plugin's binary is installed.
func (l Layout) Require(plugin string) error {
	if _, err := invoke.FindInPath(plugin, l.BinDirs); err != nil {
		return fmt.Errorf("the plugin binary %q is not in %s", plugin, strings.Join(l.BinDirs, " or "))
	}
	return nil
}

func (l Layout) plugins(state string) *libcni.CNIConfig {
	return libcni.NewCNIConfigWithCacheDir(l.BinDirs, state, &runner{})
}

// A runner runs plugins, and kills the whole process group at the deadline. libcni's default kills only the plugin, and
// then waits for as long as a delegated plugin holds the output open.
type runner struct{ version.PluginDecoder }

func (*runner) FindInPath(plugin string, paths []string) (string, error) {
	return invoke.FindInPath(plugin, paths)
}

func (*runner) ExecPlugin(ctx context.Context, path string, input []byte, environment []string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	cmd.Env, cmd.Stdin, cmd.Stderr = environment, bytes.NewReader(input), &stderr
	cmd.SysProcAttr, cmd.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, time.Second
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	output, err := cmd.Output()
	var pluginErr types.Error
	switch {
	case err == nil:
		return output, nil
	case ctx.Err() != nil:
		return nil, fmt.Errorf("plugin %s did not answer: %w", filepath.Base(path), ctx.Err())
	case json.Unmarshal(output, &pluginErr) == nil && pluginErr.Msg != "":
		return nil, fmt.Errorf("plugin %s: %w", filepath.Base(path), &pluginErr)
	}
	return nil, fmt.Errorf("plugin %s: %w: %.200q", filepath.Base(path), err, bytes.TrimSpace(stderr.Bytes()))
}

// asAdded returns the configuration and the arguments with which an attachment was made.
func asAdded(a *libcni.NetworkAttachment, current *libcni.NetworkConfigList) (*libcni.NetworkConfigList, *libcni.RuntimeConf) {
	network, err := libcni.NetworkConfFromBytes(a.Config)
	if err != nil || len(network.Plugins) == 0 || bytes.Equal(a.Config, current.Bytes) {
		network = current
	}
	return network, &libcni.RuntimeConf{ContainerID: a.ContainerID, NetNS: a.NetNS, IfName: a.IfName, Args: a.CniArgs, CapabilityArgs: a.CapabilityArgs}
}
