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
	// diagnosisTimeout is short because the node's next look at the runtime waits for it.
	diagnosisTimeout = 5 * time.Second
	// diagnosisLife bounds how long a change that leaves no trace in the folders goes unnoticed.
	diagnosisLife = time.Minute
	maxFileSize   = 1 << 20
)

// Diagnose returns a sentence for each fault in the runtime's CNI configuration and
// plugins, and none if they are sound. It changes nothing.
func Diagnose(ctx context.Context, runtime Runtime) ([]string, error) {
	layout, err := Locate(ctx, runtime)
	if err != nil {
		return nil, err
	}
	return layout.diagnose(ctx), nil
}

func (l Layout) diagnose(ctx context.Context) (faults []string) {
	ctx, cancel := context.WithTimeout(ctx, diagnosisTimeout)
	defer cancel()
	files, err := l.Files()
	if err != nil {
		faults = append(faults, err.Error())
	} else if len(files) == 0 {
		faults = append(faults, l.ConfDir+" has no *.conf, *.conflist or *.json file")
	}
	if l.maxFiles > 0 {
		files = files[:min(len(files), l.maxFiles)]
	}
	for _, file := range files {
		network, err := load(file)
		if err != nil {
			faults = append(faults, err.Error())
			continue
		}
		for _, fault := range l.examine(ctx, network) {
			faults = append(faults, file+": "+fault.Error())
		}
	}
	if _, err := l.Find("loopback"); err != nil && l.loopback {
		faults = append(faults, err.Error())
	}
	if l.Assumed && len(faults) > 0 {
		faults = append(faults, "the runtime does not name its CNI folders, so the usual ones were examined")
	}
	return faults
}

// load reads a file as the runtime does, so it forgives nothing that the runtime refuses.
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

// examine asks each of a network's plugins for its VERSION and, if all is well so far, its STATUS.
func (l Layout) examine(ctx context.Context, network *libcni.NetworkConfigList) (faults []error) {
	plugins, wanted := l.plugins(stateDir), cmp.Or(network.CNIVersion, "0.1.0")
	var names []string
	for _, plugin := range network.Plugins {
		for _, name := range []string{plugin.Network.Type, plugin.Network.IPAM.Type} {
			if name != "" && !slices.Contains(names, name) {
				names = append(names, name)
			}
		}
	}
	for _, name := range names {
		if _, err := l.Find(name); err != nil {
			faults = append(faults, err)
		} else if info, err := plugins.GetVersionInfo(ctx, name); err != nil {
			return append(faults, fmt.Errorf("VERSION: %w", err))
		} else if spoken := info.SupportedVersions(); !slices.Contains(spoken, wanted) {
			faults = append(faults, fmt.Errorf("plugin %s does not speak cniVersion %s, only %s", name, wanted, strings.Join(spoken, ", ")))
		}
	}
	if len(faults) == 0 {
		if err := plugins.GetStatusNetworkList(ctx, network); err != nil {
			faults = append(faults, fmt.Errorf("STATUS: %w", err))
		}
	}
	return faults
}

// An Explainer repeats a diagnosis until there is cause for another. It serves one goroutine.
type Explainer struct {
	Runtime Runtime

	layout         Layout
	message, stamp string
	at             time.Time
	faults         []string
}

// Explain returns the faults behind the message of a runtime whose network is not ready.
func (e *Explainer) Explain(ctx context.Context, message string) []string {
	if message == e.message && time.Since(e.at) < diagnosisLife && e.layout.stamp() == e.stamp {
		return e.faults
	}
	layout, err := Locate(ctx, e.Runtime)
	// The stamp comes first, so that a change during the diagnosis calls for another.
	e.layout, e.message, e.stamp, e.at = layout, message, layout.stamp(), time.Now()
	if err != nil {
		e.faults = []string{err.Error()}
	} else {
		e.faults = layout.diagnose(ctx)
	}
	return e.faults
}

// stamp changes when any file in the folders does.
func (l Layout) stamp() string {
	var stamp strings.Builder
	for _, dir := range append([]string{l.ConfDir}, l.BinDirs...) {
		entries, _ := os.ReadDir(dir) // the diagnosis says what is wrong with it
		for _, entry := range entries {
			if info, err := os.Stat(filepath.Join(dir, entry.Name())); err == nil {
				fmt.Fprintln(&stamp, entry.Name(), info.Size(), info.Mode(), info.ModTime().UnixNano())
			}
		}
	}
	return stamp.String()
}
