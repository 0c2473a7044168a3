package lab

import (
	"context"
	"errors"
	"path/filepath"
)

// SystemdFolder is where a node has the stand-ins for systemctl, systemd-run and sudo. A command that wants them puts
// it first on its PATH.
const SystemdFolder = "/opt/bin"

// StartSystemd starts the stand-in for systemd, with a system bus, and makes containerd a unit that it restarts.
// From then on StopRuntime has no effect.
func (n *Node) StartSystemd(ctx context.Context) error {
	if n.cluster.Runtime == CRIO {
		return errors.New("the stand-in for systemd runs only containerd")
	}
	program, err := n.cluster.Cache.FakeSystemd(ctx)
	if err != nil {
		return err
	}
	const install = `mkdir -p "$1"; for name in systemd systemd-run systemctl sudo; do ln -s "$2" "$1/$name"; done`
	if _, err := n.Run(ctx, "sh", "-ec", install, "sh", SystemdFolder, program); err != nil {
		return err
	}
	if err := n.StopRuntime(ctx); err != nil {
		return err
	}
	if err := n.StartDaemon(ctx, "systemd", filepath.Join(SystemdFolder, "systemd")); err != nil {
		return err
	}
	for _, command := range [][]string{
		{filepath.Join(SystemdFolder, "systemd-run"), "--unit=containerd", "-p", "Restart=always", "-p", "StandardError=append:/var/log/containerd.log", "containerd"},
		{"ctr", "version"},
	} {
		if err := n.await(ctx, "containerd as a unit", []string{"systemd"}, func(ctx context.Context) error {
			_, err := n.Run(ctx, command...)
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}
