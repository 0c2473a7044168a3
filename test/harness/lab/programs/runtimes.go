package programs

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
)

const (
	crioModule = "github.com/cri-o/cri-o"
	// newerDebian has containerd 1.7, and a later gVisor.
	newerDebian = "trixie"
)

// CRI-O is large, and nothing measures its speed, so it is compiled without optimization.
var crio = recipe{
	name: "crio", version: "v1.34.0", cgo: true, programs: [][2]string{{"crio", crioModule + "/cmd/crio"}},
	tags:  "containers_image_openpgp,containers_image_ostree_stub,exclude_graphdriver_btrfs,seccomp",
	flags: []string{"-ldflags=-s -w", "-gcflags=github.com/...=-N -l -dwarf=false", "-gcflags=k8s.io/...=-N -l -dwarf=false"},
}

// CRIODir returns the folder of crio and pinns.
func (c Cache) CRIODir() string { return filepath.Join(c.Dir, crio.folder(), "bin") }

// InstallCRIO makes sure of CRI-O, of its helper pinns, which is in C, and of Debian's conmon.
func (c Cache) InstallCRIO(ctx context.Context) error {
	if err := c.apt(ctx, "conmon", "libseccomp-dev", "pkg-config"); err != nil {
		return err
	}
	if err := c.build(ctx, crio); err != nil {
		return err
	}
	return c.produce(ctx, filepath.Join(c.CRIODir(), "pinns"), func(output string) error {
		source, err := run(ctx, filepath.Dir(c.CRIODir()), goEnv(true), "go", "list", "-m", "-f", "{{.Dir}}", crioModule)
		if err != nil {
			return err
		}
		_, err = run(ctx, filepath.Join(strings.TrimSpace(string(source)), "pinns/src"), nil, "gcc", "-std=c99", "-Os", "-static", "-o", output, "pinns.c", "sysctl.c")
		return err
	})
}

// OldContainerdDir returns the folder of containerd 1.7, its shim and ctr.
func (c Cache) OldContainerdDir() string { return c.unpacked(newerDebian, "containerd") + "/usr/bin" }

// InstallOldContainerd makes sure of containerd 1.7.
func (c Cache) InstallOldContainerd(ctx context.Context) error {
	_, err := c.Unpack(ctx, newerDebian, "containerd")
	return err
}

// Runsc returns the path of gVisor. Debian has no containerd shim for it.
func (c Cache) Runsc() string { return c.unpacked(newerDebian, "runsc") + "/usr/bin/runsc" }

// InstallRunsc makes sure of gVisor.
func (c Cache) InstallRunsc(ctx context.Context) error {
	_, err := c.Unpack(ctx, newerDebian, "runsc")
	return err
}

// Crun returns the path of crun.
func (c Cache) Crun() string { return filepath.Join(c.Dir, "crun/conda/bin/crun") }

// InstallCrun makes sure of crun. Debian 12's is too old for containerd 2.4.
func (c Cache) InstallCrun(ctx context.Context) error {
	if !c.conda(ctx, filepath.Join(c.Dir, "crun"), "crun", "crun>=1.21") {
		return errors.New("crun comes from conda-forge, which needs micromamba on the PATH")
	}
	return nil
}
