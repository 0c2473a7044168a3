// Package proxy owns the commands that run or clean up the proxy half by itself: `keelson proxy`, a link named
// kube-proxy, and `keelson cleanup`.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"keelson/cmd/keelson/internal/process"
	"keelson/cmd/keelson/internal/subcommand"
	"keelson/internal/writes"
	"keelson/network/pod/policy"
	"keelson/network/proxy"
	"keelson/network/proxy/config"
	"keelson/systemd"
)

// Main runs the proxy half alone, with kube-proxy's flags.
func Main(ctx context.Context, args []string, out io.Writer) error {
	command, err := config.Parse(args)
	switch {
	case err != nil:
		return err
	case command.Help:
		_, err = fmt.Fprint(out, "Usage: keelson proxy [flags]\n\nRun the proxy half alone, in place of kube-proxy.\n\n", config.Usage())
		return err
	case command.VersionLine != "":
		_, err = fmt.Fprintln(out, command.VersionLine)
		return err
	case command.WriteConfigTo != "":
		return command.Write(command.WriteConfigTo)
	case command.Cleanup:
		return proxy.RemoveRulesAndStock(ctx)
	case command.InitOnly:
		return command.Conntrack.Apply("/")
	}
	process.SetLogger(command.LogFormat, command.Verbosity)
	name := command.HostnameOverride
	if name == "" {
		if name, err = os.Hostname(); err != nil {
			return fmt.Errorf("find the node's name: %w", err)
		}
	}
	name = strings.ToLower(strings.TrimSpace(name))
	half, err := proxy.NewStandalone(command, name)
	if err != nil {
		return err
	}
	slog.Info("Starting Keelson's proxy half", "version", command.Release, "node", name)
	process.SetOOMScoreAdj(command.OOMScoreAdj)
	go systemd.Supervise(ctx, half)
	return half.Run(writes.With(ctx, writes.New()))
}

// Cleanup runs `keelson cleanup`.
func Cleanup(ctx context.Context, args []string, out io.Writer) error {
	const summary = "Remove the proxy half's rules, in every mode, and those of network policies. Stop Keelson first, or it puts them back."
	if done, err := subcommand.Parse(subcommand.NewFlagSet("cleanup"), summary, args, out); done {
		return err
	}
	return errors.Join(proxy.RemoveRules(ctx), policy.Remove(ctx))
}
