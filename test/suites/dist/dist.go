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
	program, err := labtest.Program()
	if err != nil {
		return debs, err
	}
	dir := filepath.Join(c.Dir, "packages")
	script, err := repo.Path("packaging/pack.sh")
	if err != nil {
		return debs, err
	}
	if out, err := exec.CommandContext(ctx, script, program, runtime.GOARCH, dir, "deb").CombinedOutput(); err != nil {
		return debs, fmt.Errorf("%s: %w\n%s", script, err, out)
	}
	for name, path := range map[string]*string{"keelson": &debs.Keelson, "keelson-kubelet": &debs.Kubelet} {
		found, _ := filepath.Glob(filepath.Join(dir, name+"_*.deb"))
		if len(found) != 1 {
			return debs, fmt.Errorf("%s has %d packages named %s, want 1", dir, len(found), name)
		}
		*path = found[0]
	}
	return debs, nil
}

// install first gives the node a /usr of its own, and an empty database of packages.
const install = `
if [ ! -e /var/lib/dpkg/status ]; then
	mkdir -p /mnt/usr/upper /mnt/usr/work /var/lib/dpkg/info /var/lib/dpkg/updates
	mount -t overlay overlay -o lowerdir=/usr,upperdir=/mnt/usr/upper,workdir=/mnt/usr/work /usr
	touch /var/lib/dpkg/status
fi
grep -q ' /usr overlay .*upperdir=/mnt/usr/upper' /proc/mounts
dpkg --force-unsafe-io --install "$@" >&2`

// Install gives packages to dpkg on a lab node. The host's files stay as they are.
func Install(ctx context.Context, node *lab.Node, debs ...string) error {
	_, err := node.Run(ctx, append([]string{"sh", "-ec", install, "sh"}, debs...)...)
	return err
}
