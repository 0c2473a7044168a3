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

// An otherNetwork says that the runtime's CNI folder has files besides Keelson's. The runtime uses
// only the first by name, so one of the two networks would be passed over in silence.
type otherNetwork struct {
	files []string
	// passedOver is true if Keelson's file is there and comes first. The bridge is then the node's
	// network, and to withdraw it would hand the pods to a file that has never been in use.
	passedOver bool
	// hasPods keeps the bridge in place, since those pods would lose their routes.
	hasPods bool
}

func (o *otherNetwork) Error() string {
	files := strings.Join(o.files, ", ")
	if o.passedOver {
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

// IsInUse reports whether new pods join the bridge, given what onOther has heard.
func IsInUse(other error) bool {
	o, is := errors.AsType[*otherNetwork](other)
	return !is || o.passedOver
}

// onlyLoopback reports whether a file is no network, but only brings lo up.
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
	other := &otherNetwork{passedOver: slices.IndexFunc(files, isOwn) == 0}
	if other.files = slices.DeleteFunc(files, isOwn); len(other.files) == 0 {
		return nil, nil
	} else if !other.passedOver {
		other.hasPods, err = cni.HasPods(ctx, n.runtime, networkName)
	}
	return other, err
}

// withdraw removes what would get in the other network's way. The link stays, since others use its name too.
func (n *Network) withdraw(ctx context.Context) error {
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
