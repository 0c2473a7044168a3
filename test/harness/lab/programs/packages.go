package programs

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

func (c Cache) installPackages(ctx context.Context) error {
	return c.apt(ctx, "iproute2", "iptables", "nftables", "ipset", "ipvsadm", "conntrack", "busybox-static",
		"containernetworking-plugins", "bind9-dnsutils", "netcat-openbsd", "curl", "wget", "procps", "util-linux", "e2fsprogs", "xfsprogs", "kmod", "gcc", "libc6-dev")
}

func (c Cache) apt(ctx context.Context, packages ...string) error {
	installed := func() bool {
		out, err := run(ctx, "", nil, append([]string{"dpkg-query", "-W", "-f", "${db:Status-Status}\n"}, packages...)...)
		return err == nil && strings.ReplaceAll(string(out), "installed\n", "") == ""
	}
	return c.once(ctx, "Debian packages", installed, func() error {
		if _, err := run(ctx, "", nil, "apt-get", "update", "-qq"); err != nil {
			return err
		}
		install := append([]string{"apt-get", "install", "-y", "-qq", "--no-install-recommends"}, packages...)
		_, err := run(ctx, "", []string{"DEBIAN_FRONTEND=noninteractive"}, install...)
		return err
	})
}

// conda tries to install packages from conda-forge in dir/conda, and reports whether they are there.
// It does not try again once dir/bin/program has been built instead.
func (c Cache) conda(ctx context.Context, dir, program string, packages ...string) bool {
	prefix := filepath.Join(dir, "conda")
	complete := func() bool { return exists(filepath.Join(prefix, "complete")) }
	if _, err := exec.LookPath("micromamba"); err != nil || exists(filepath.Join(dir, "bin", program)) {
		return complete()
	}
	err := c.once(ctx, strings.Join(packages, " ")+" from conda-forge", complete, func() error {
		if err := os.RemoveAll(prefix); err != nil {
			return err
		}
		create := []string{"micromamba", "create", "-y", "-q", "-p", prefix, "--override-channels", "-c", "conda-forge"}
		if _, err := run(ctx, "", nil, append(create, packages...)...); err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(prefix, "complete"), nil, 0o644)
	})
	if err != nil && ctx.Err() == nil {
		_, _ = fmt.Fprintln(c.Progress, "  conda-forge did not supply that; building from Go modules instead")
	}
	return err == nil
}

func (c Cache) installRunc(ctx context.Context) error {
	if c.conda(ctx, filepath.Join(c.Dir, runc.folder()), "runc", "runc=1.4") {
		return nil
	}
	if err := c.apt(ctx, "libseccomp-dev", "pkg-config"); err != nil {
		return err
	}
	return c.build(ctx, runc)
}

func (c Cache) installCoreDNS(ctx context.Context) error {
	if c.conda(ctx, filepath.Join(c.Dir, coredns.folder()), "coredns", "coredns>=1.8.4") {
		return nil
	}
	return c.build(ctx, coredns)
}
