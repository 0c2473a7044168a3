package cni

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
)

const (
	// diagnosisTimeout is short because the node's next check of the runtime's status waits for it.
	diagnosisTimeout = 5 * time.Second
	// diagnosisTTL bounds how long a change goes unnoticed if it touches no file in the CNI directories.
	diagnosisTTL = time.Minute
	maxFileSize  = 1 << 20
)

// Diagnose returns a sentence for each fault in the runtime's CNI configuration and
// plugins, and none if they are sound. It changes nothing.
func (l Layout) Diagnose(ctx context.Context) (faults []string) {
	ctx, cancel := context.WithTimeout(ctx, diagnosisTimeout)
	defer cancel()
	versions := &versionRunner{}
	l, err := l.withNetworks(ctx, versions)
	if err != nil {
		return []string{err.Error()}
	}
	files, err := l.Files()
	if err != nil {
		faults = append(faults, err.Error())
	} else if len(files) == 0 {
		faults = append(faults, l.ConfDir+" has no *.conf, *.conflist or *.json file")
	}
	if l.chosen != "" {
		files = []string{l.chosen}
	} else if l.maxFiles > 0 {
		files = files[:min(len(files), l.maxFiles)]
	}
	for _, file := range files {
		network, err := load(file)
		if err != nil {
			faults = append(faults, err.Error())
			continue
		}
		for _, fault := range l.probePlugins(ctx, network, versions) {
			faults = append(faults, file+": "+fault.Error())
		}
	}
	if err := l.Require("loopback"); err != nil && l.loopback {
		faults = append(faults, err.Error())
	}
	faults = append(faults, l.missingDefault()...)
	if l.Assumed && len(faults) > 0 {
		faults = append(faults, "the runtime does not name its CNI folders, so the usual ones were examined")
	}
	return faults
}

// load parses a file as strictly as the runtime does.
func load(file string) (network *libcni.NetworkConfigList, err error) {
	if info, err := os.Stat(file); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() || info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s is not a regular file of at most 1 MiB", file)
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	if bytes.HasPrefix(text, []byte("\ufeff")) {
		return nil, fmt.Errorf("%s, line 1: the runtime does not accept a byte order mark", file)
	}
	if syntax, bad := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(json.RawMessage))); bad {
		return nil, fmt.Errorf("%s, line %d: %w", file, 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")), syntax)
	}
	if filepath.Ext(file) == ".conflist" {
		network, err = libcni.NetworkConfFromFile(file)
	} else if plugin, invalid := libcni.NetworkPluginConfFromBytes(text); invalid != nil {
		err = fmt.Errorf("%w (a list of plugins must be named *.conflist)", invalid)
	} else {
		network = &libcni.NetworkConfigList{Name: plugin.Network.Name, CNIVersion: plugin.Network.CNIVersion, Plugins: []*libcni.PluginConfig{plugin}}
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return network, nil
}

// probePlugins runs VERSION on each plugin of a network and, if that finds no fault, STATUS.
func (l Layout) probePlugins(ctx context.Context, network *libcni.NetworkConfigList, versions *versionRunner) (faults []error) {
	wanted := cmp.Or(network.CNIVersion, "0.1.0")
	var names []string
	for _, plugin := range network.Plugins {
		names = append(names, plugin.Network.Type, plugin.Network.IPAM.Type)
	}
	for i, name := range names {
		if name == "" || slices.Contains(names[:i], name) {
			continue
		}
		if err := l.Require(name); err != nil {
			faults = append(faults, err)
		} else if info, err := libcni.NewCNIConfig(l.BinDirs, versions).GetVersionInfo(ctx, name); err != nil {
			return append(faults, fmt.Errorf("VERSION: %w", err))
		} else if supported := info.SupportedVersions(); !slices.Contains(supported, wanted) {
			faults = append(faults, fmt.Errorf("plugin %s does not speak cniVersion %s, only %s", name, wanted, strings.Join(supported, ", ")))
		}
	}
	if len(faults) == 0 {
		if err := l.plugins(stateDir).GetStatusNetworkList(ctx, network); err != nil {
			faults = append(faults, fmt.Errorf("STATUS: %w", err))
		}
	}
	return faults
}

// An Explainer caches a diagnosis until the runtime's message or a CNI file changes, or diagnosisTTL passes. It is not
// safe for concurrent use.
type Explainer struct {
	Runtime Runtime

	layout               Layout
	message, fingerprint string
	at                   time.Time
	faults               []string
}

// Explain returns the faults behind the message of a runtime whose network is not ready.
func (e *Explainer) Explain(ctx context.Context, message string) []string {
	if message == e.message && time.Since(e.at) < diagnosisTTL && e.layout.fingerprint() == e.fingerprint {
		return e.faults
	}
	layout, err := Locate(ctx, e.Runtime)
	// The fingerprint is taken first, so that a change during the diagnosis causes another.
	e.layout, e.message, e.fingerprint, e.at = layout, message, layout.fingerprint(), time.Now()
	if err != nil {
		e.faults = []string{err.Error()}
	} else {
		e.faults = layout.Diagnose(ctx)
	}
	return e.faults
}

// fingerprint returns a text that changes when any file in the CNI directories does.
func (l Layout) fingerprint() string {
	var fingerprint strings.Builder
	for _, dir := range append([]string{l.ConfDir}, l.BinDirs...) {
		entries, _ := os.ReadDir(dir) // the diagnosis says what is wrong with it
		for _, entry := range entries {
			if info, err := os.Stat(filepath.Join(dir, entry.Name())); err == nil {
				fmt.Fprintln(&fingerprint, entry.Name(), info.Size(), info.Mode(), info.ModTime().UnixNano())
			}
		}
	}
	return fingerprint.String()
}
