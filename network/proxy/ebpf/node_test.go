package ebpf

import (
	"context"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/netns"
	"keelson/network/proxy/dataplanetest"
	"keelson/network/proxy/service"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// inNode is dataplanetest.InNode, with a cgroup and a BPF file system that are the test's own.
func inNode(t *testing.T) (Options, bool) {
	t.Helper()
	if !dataplanetest.InNode(t) {
		return Options{}, false
	}
	if err := Supported(t.Context(), Options{}); err != nil {
		t.Skip(err)
	}
	root, err := Options{}.cgroup()
	must(t, err)
	cgroups, err := os.ReadFile("/proc/self/cgroup")
	must(t, err)
	_, own, _ := strings.Cut("\n"+string(cgroups), "\n0::")
	parent := filepath.Join(root, strings.TrimSpace(own))
	cgroup, err := os.MkdirTemp(parent, "keelson-test-")
	must(t, err)
	join := func(dir string) { must(t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)) }
	join(cgroup)
	mount := t.TempDir()
	options := Options{Cgroup: cgroup, Pins: filepath.Join(mount, "keelson")}
	t.Cleanup(func() {
		must(t, options.pins().remove())
		_ = unix.Unmount(mount, unix.MNT_DETACH) // a test may not have mounted it
		join(parent)
		must(t, os.Remove(cgroup))
	})
	return options, true
}

// onOneMachine exempts the namespaces that stand for other machines, which share the node's cgroup in a test.
type onOneMachine struct {
	*Dataplane
	t *testing.T
}

func (d onOneMachine) Replace(ctx context.Context, all []service.Frontend) error {
	err := d.Dataplane.Replace(ctx, all)
	for _, subnet := range []byte{dataplanetest.LinkSubnet, dataplanetest.RemoteSubnet} {
		if path := namespaceWith(d.t, dataplanetest.IP(ipfamily.IPv4, subnet, 2)); path != "" && err == nil {
			err = Exempt(d.options, path)
		}
	}
	return err
}

// namespaceWith returns the path of the open network namespace that has an address, if any.
func namespaceWith(t *testing.T, ip netip.Addr) string {
	paths, err := filepath.Glob("/proc/self/fd/*")
	must(t, err)
	for _, path := range paths {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "net:") && netns.Do(path, func() error {
			socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: ip.AsSlice()})
			if err != nil {
				return err
			}
			return socket.Close()
		}) == nil {
			return path
		}
	}
	return ""
}
