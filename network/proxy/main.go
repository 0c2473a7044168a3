package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"keelson/internal/version"
	"keelson/internal/writes"
	"keelson/network/proxy/config"
	"keelson/network/proxy/service"
	"keelson/systemd"
)

// Main runs the proxy half alone, with kube-proxy's flags.
func Main(ctx context.Context, args []string) error {
	command, err := config.Parse(args)
	switch {
	case err != nil:
		return err
	case command.Help:
		_, err = fmt.Print("Usage: keelson proxy [flags]\n\nRun the proxy half alone, in place of kube-proxy.\n\n", config.Usage())
		return err
	case command.Version:
		_, err = fmt.Println(command.VersionLine)
		return err
	case command.WriteConfigTo != "":
		return command.Write(command.WriteConfigTo)
	case command.Cleanup:
		return removeLeftovers(ctx, mode{})
	case command.InitOnly:
		return command.Conntrack.Apply("/")
	}
	slog.SetDefault(systemd.NewLogger(command.LogFormat, command.Verbosity))
	name := command.HostnameOverride
	if name == "" {
		if name, err = os.Hostname(); err != nil {
			return fmt.Errorf("find the node's name: %w", err)
		}
	}
	name = strings.ToLower(strings.TrimSpace(name))
	proxy, err := newProxy(command.Config, Options{NodeName: name, ConfigFile: command.File})
	if err != nil {
		return err
	}
	proxy.alone = true
	slog.Info("Starting Keelson's proxy half", "version", version.String(), "node", name)
	if err := os.WriteFile("/proc/self/oom_score_adj", []byte(strconv.Itoa(command.OOMScoreAdj)), 0); err != nil {
		slog.Warn("Cannot apply oomScoreAdj", "value", command.OOMScoreAdj, "err", err)
	}
	go systemd.Supervise(ctx, proxy)
	return proxy.Run(writes.With(ctx, writes.New()))
}

// Cleanup removes the rules of every mode, and leaves kube-proxy's alone.
func Cleanup(ctx context.Context, args []string) error {
	flags := newFlags("cleanup", "Remove the proxy half's rules, in every mode. Stop the proxy half first, or it puts them back.")
	if done, err := flags.parse(args, os.Stdout); done {
		return err
	}
	var failures []error
	for _, m := range modes() {
		if err := m.open(service.Settings{}).Cleanup(ctx); err != nil {
			failures = append(failures, fmt.Errorf("remove the rules of mode %s: %w", m.name, err))
		}
	}
	return errors.Join(failures...)
}
