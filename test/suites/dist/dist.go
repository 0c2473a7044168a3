// Package dist packs the checkout's binary as "make dist" does, and installs the packages on lab nodes.
package dist

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// Debs are the paths of the two packages. Lab nodes see them there too.
type Debs struct{ Keelson, Kubelet string }

// Pack writes the .debs of bin/keelson into a lab's folder.
func Pack(ctx context.Context, c *lab.Cluster) (debs Debs, err error) {
	debs.Keelson, debs.Kubelet, err = pack(ctx, c, "deb")
	return debs, err
}

// pack writes the two packages in a format, and returns their paths.
func pack(ctx context.Context, c *lab.Cluster, format string) (keelson, kubelet string, _ error) {
	program, err := labtest.Program()
	if err != nil {
		return "", "", err
	}
	dir := filepath.Join(c.Dir, "packages")
	script, err := repo.Path("packaging/pack.sh")
	if err != nil {
		return "", "", err
	}
	if out, err := exec.CommandContext(ctx, script, program, runtime.GOARCH, dir, format).CombinedOutput(); err != nil {
		return "", "", fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	for name, path := range map[string]*string{"keelson": &keelson, "keelson-kubelet": &kubelet} {
		found, _ := filepath.Glob(filepath.Join(dir, name+"?[0-9]*."+format))
		if len(found) != 1 {
			return "", "", fmt.Errorf("%s has %d packages named %s, want 1", dir, len(found), name)
		}
		*path = found[0]
	}
	return keelson, kubelet, nil
}

// install starts from an empty database of packages, since a node has its own /var/lib.
const install = `
mkdir -p /var/lib/dpkg/info /var/lib/dpkg/updates
touch /var/lib/dpkg/status
dpkg --force-unsafe-io --install "$@" >&2`

// Install gives packages to dpkg on a lab node. The host's files stay as they are.
func Install(ctx context.Context, node *lab.Node, debs ...string) error {
	if err := node.OwnUsr(ctx); err != nil {
		return err
	}
	_, err := node.Run(ctx, append([]string{"sh", "-ec", install, "sh"}, debs...)...)
	return err
}
