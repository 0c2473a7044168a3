// Package crio reads the settings of a running CRI-O that CRI does not report.
package crio

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"time"
)

// Name is CRI-O's name in its answer to CRI's Version call.
const Name = "cri-o"

const maxReply = 1 << 20

// A Config is part of CRI-O's configuration, with its defaults, drop-ins and flags applied.
type Config struct {
	NetworkDir string
	PluginDirs []string
	// DefaultNetwork is the name of the pods' network, or "" for that of the first usable file.
	DefaultNetwork string
	// PullProgressTimeout is how long a pull may receive nothing. Zero, the default, is no limit.
	PullProgressTimeout time.Duration
}

// ReadConfig asks CRI-O for its configuration, which it serves over HTTP/1 on its CRI socket.
func ReadConfig(ctx context.Context, socket string) (Config, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://localhost/config", nil)
	if err != nil {
		return Config{}, err
	}
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return Config{}, fmt.Errorf("GET /config on %s: %w", socket, err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		return Config{}, fmt.Errorf("GET /config on %s: %s", socket, response.Status)
	}
	text, err := io.ReadAll(io.LimitReader(response.Body, maxReply))
	if err != nil {
		return Config{}, fmt.Errorf("GET /config on %s: %w", socket, err)
	}
	return parseConfig(string(text))
}

// parseConfig reads TOML only as CRI-O's encoder writes it: one key on each line, with strings and arrays of strings
// that are also JSON.
func parseConfig(text string) (Config, error) {
	var config Config
	table, timeout := "", "0s"
	fields := map[string]any{
		"crio.network.network_dir":         &config.NetworkDir,
		"crio.network.plugin_dirs":         &config.PluginDirs,
		"crio.network.cni_default_network": &config.DefaultNetwork,
		"crio.image.pull_progress_timeout": &timeout,
	}
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), " = ")
		if strings.HasPrefix(key, "[") {
			table = strings.Trim(key, "[]")
		} else if field := fields[table+"."+key]; field != nil {
			if err := json.Unmarshal([]byte(value), field); err != nil {
				return Config{}, fmt.Errorf("%s.%s: %w", table, key, err)
			}
		}
	}
	var err error
	if config.PullProgressTimeout, err = time.ParseDuration(timeout); err != nil {
		return Config{}, fmt.Errorf("crio.image.pull_progress_timeout: %w", err)
	}
	return config, nil
}
