package bridge

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"keelson/network/pod/cni"
)

// An otherNetwork is the error that the runtime's CNI directory has files besides Keelson's. The runtime uses only the
// first by name, and silently ignores the rest.
type otherNetwork struct {
	files []string
	// ignored is true if Keelson's file exists and comes first. The bridge is then the node's network, and removing it
	// would move the pods to a configuration that has never been used.
	ignored bool
	// hasPods is true if pods are on the bridge. It then stays, since they would lose their routes.
	hasPods bool
}

func (o *otherNetwork) Error() string {
	files := strings.Join(o.files, ", ")
	if o.ignored {
		return "the bridge keeps serving, and the runtime passes over another CNI configuration: remove " + files + ", or drop the flag and remove " + configFile
	} else if o.hasPods {
		return "the bridge stays only until its last pod has gone, since there is another CNI configuration: remove " + files + ", or drop the flag"
	}
	return "the bridge is not started, since there is another CNI configuration: remove " + files + ", or drop the flag"
}

func isOther(err error) bool {
	_, is := errors.AsType[*otherNetwork](err)
	return is
}

// IsInUse reports whether new pods join the bridge, given the last argument of onOther.
func IsInUse(other error) bool {
	o, is := errors.AsType[*otherNetwork](other)
	return !is || o.ignored
}

// onlyLoopback reports whether a CNI configuration file only brings lo up.
func onlyLoopback(file string) bool {
	var parsed struct {
		Type    string
		Plugins []struct{ Type string }
	}
	text, err := os.ReadFile(file)
	if err != nil || json.Unmarshal(text, &parsed) != nil {
		return false
	} else if len(parsed.Plugins) == 0 {
		return parsed.Type == "loopback"
	}
	return !slices.ContainsFunc(parsed.Plugins, func(p struct{ Type string }) bool { return p.Type != "loopback" })
}

// findOther returns nil if the bridge is the node's only network.
func (n *Network) findOther(ctx context.Context) (*otherNetwork, error) {
	files, err := n.layout.Files()
	if err != nil {
		return nil, err
	}
	slices.Sort(files)
	isOwn := func(file string) bool { return filepath.Base(file) == configFile }
	files = slices.DeleteFunc(files, func(file string) bool { return filepath.Base(file) > configFile && onlyLoopback(file) })
	other := &otherNetwork{ignored: slices.IndexFunc(files, isOwn) == 0}
	if other.files = slices.DeleteFunc(files, isOwn); len(other.files) == 0 {
		return nil, nil
	} else if !other.ignored {
		other.hasPods, err = cni.HasPods(ctx, n.runtime, networkName)
	}
	return other, err
}

// tearDown removes the CNI configuration, routes and masquerade in favour of another network. The link cni0 stays,
// since other networks use that name too.
func (n *Network) tearDown(ctx context.Context) error {
	path := filepath.Join(n.layout.ConfDir, configFile)
	if err := os.Remove(path); err == nil {
		slog.Info("Removed the pod network's CNI configuration, which no pod uses, in favour of another", "file", path)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("make way for another CNI configuration: %w", err)
	}
	routes, err := installedRoutes()
	if err == nil {
		err = setRoutes(routes, nil)
	}
	report(ctx, "forwarding", nil)
	report(ctx, "routes", err)
	report(ctx, "masquerade", n.table.remove(ctx))
	return nil
}
