package bridge

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"keelson/network/cni"
)

// An otherNetwork says that the runtime's CNI folder has files besides Keelson's. The runtime uses
// only the first by name, so one of the two networks would be passed over in silence.
type otherNetwork struct {
	files []string
	// hasPods keeps the bridge in place, since those pods would lose their routes.
	hasPods bool
}

func (o *otherNetwork) Error() string {
	files := strings.Join(o.files, ", ")
	if o.hasPods {
		return "the bridge stays only until its last pod has gone, since there is another CNI configuration: remove " + files + ", or drop the flag"
	}
	return "the bridge is not started, since there is another CNI configuration: remove " + files + ", or drop the flag"
}

func isOther(err error) bool {
	_, is := errors.AsType[*otherNetwork](err)
	return is
}

func otherFiles(layout cni.Layout) ([]string, error) {
	files, err := layout.Files()
	slices.Sort(files)
	return slices.DeleteFunc(files, func(file string) bool { return filepath.Base(file) == configFile }), err
}

// findOther returns nil if the bridge is the node's only network.
func (n *Network) findOther(ctx context.Context) (*otherNetwork, error) {
	files, err := otherFiles(n.layout)
	if err != nil || len(files) == 0 {
		return nil, err
	}
	hasPods, err := cni.HasPods(ctx, n.runtime, networkName)
	return &otherNetwork{files, hasPods}, err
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
