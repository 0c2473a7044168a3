// Package ebpf programs Services with cgroup socket hooks on top of nftables. kube-proxy has no such mode.
//
// A TCP connection to a cluster IP that starts on this node gets its backend in connect(),
// so its packets need no translation. The whole nftables back end is installed too and
// serves all other traffic, so it is always safe for the hook to leave a connection alone.
package ebpf

// Generating needs Debian's clang-14, llvm and libbpf-dev. Building does not.
//go:generate go run github.com/cilium/ebpf/cmd/bpf2go -cc clang-14 -target bpfel,bpfeb hooks hooks.c -- -Wall -Werror -I/usr/include/x86_64-linux-gnu -I/usr/include/aarch64-linux-gnu

import (
	"context"
	"errors"
	"fmt"
	"maps"

	"keelson/network/proxy/nftables"
	"keelson/network/proxy/service"
)

// Options say where the hooks go. The zero value suits a node.
type Options struct {
	// Cgroup is the cgroup v2 folder whose processes are served. The default is
	// the root of the cgroup namespace, which in a container is the node's subtree.
	Cgroup string
	// Pins is the folder in which the hooks are pinned, so that they outlive the process. A BPF
	// file system is mounted on its parent if there is none. The default is in /sys/fs/bpf, and is
	// named for the network namespace's cookie, since nodes may share a kernel.
	Pins string
	// HostNamespaceOnly leaves pods to nftables, so that the rules of a service
	// mesh in the pod see the Service's address.
	HostNamespaceOnly bool
	// Exemptions, if set, are in force before any hook is attached.
	Exemptions *Exemptions
}

// A Dataplane programs frontends with socket hooks over nftables. It implements service.Dataplane.
type Dataplane struct {
	settings service.Settings
	options  Options
	nft      *nftables.Dataplane
	// maps and programs are set by a Replace that succeeds.
	maps     *hookMaps
	programs programIDs
}

// New prepares the back end, and changes nothing.
func New(settings service.Settings, options Options) *Dataplane {
	return &Dataplane{settings: settings, options: options, nft: nftables.New(settings)}
}

// servedByHook reports whether choosing a backend in connect() does all that a
// frontend needs. Only cluster IPs qualify: the API server allocates those,
// while any user can claim any address as an external IP.
func servedByHook(f service.Frontend, settings service.Settings) bool {
	return f.Kind == service.ClusterIP && f.Protocol == service.TCP && f.Affinity == 0 &&
		len(f.Backends) > 0 && !settings.MasqueradeAll
}

// Replace installs exactly these frontends. It fills the maps, and then replaces
// any attached programs with this version's.
func (d *Dataplane) Replace(ctx context.Context, all []service.Frontend) error {
	d.closeMaps()
	if err := d.nft.Replace(ctx, all); err != nil {
		return err
	}
	pins := d.options.pins()
	objects, err := pins.load(d.options)
	if err != nil {
		return err
	}
	defer func() {
		_ = errors.Join(objects.hooksPrograms.Close(), objects.Dialled.Close(), objects.Exempt.Close())
	}()
	d.maps = &hookMaps{frontends: objects.Frontends, backends: objects.Backends}
	if err = errors.Join(d.options.Exemptions.writeTo(objects.Exempt), d.fillMaps(all)); err == nil {
		d.programs, err = pins.attach(d.options, &objects.hooksPrograms)
	}
	if err != nil {
		d.closeMaps()
		return err
	}
	return pins.removeOtherVersions()
}

func (d *Dataplane) fillMaps(all []service.Frontend) error {
	if err := d.maps.load(); err != nil {
		return err
	}
	stale := maps.Clone(d.maps.lists)
	for _, f := range all {
		if servedByHook(f, d.settings) {
			delete(stale, endpoint(f.IP, f.Port))
		}
	}
	for key := range stale {
		if err := d.maps.remove(key); err != nil {
			return err
		}
	}
	return d.apply(all, nil)
}

func (d *Dataplane) closeMaps() {
	if d.maps != nil {
		_ = errors.Join(d.maps.frontends.Close(), d.maps.backends.Close())
		d.maps = nil
	}
}

var errNotInstalled = errors.New("the socket hooks have not been installed")

// Update applies one change, to nftables and then to the maps.
func (d *Dataplane) Update(ctx context.Context, changed []service.Frontend, removed []service.Address) error {
	if d.maps == nil {
		return errNotInstalled
	}
	if err := d.nft.Update(ctx, changed, removed); err != nil {
		return err
	}
	return d.apply(changed, removed)
}

func (d *Dataplane) apply(changed []service.Frontend, removed []service.Address) (err error) {
	for _, address := range removed {
		if address.Protocol == service.TCP {
			err = errors.Join(err, d.maps.remove(endpoint(address.IP, address.Port)))
		}
	}
	for _, f := range changed {
		if err != nil {
			break
		} else if servedByHook(f, d.settings) {
			err = d.maps.set(endpoint(f.IP, f.Port), f.Backends)
		} else if f.Protocol == service.TCP {
			err = d.maps.remove(endpoint(f.IP, f.Port))
		}
	}
	return err
}

// Check verifies the nftables table, the pins, the links and one frontend in the maps.
func (d *Dataplane) Check(ctx context.Context) error {
	if d.maps == nil {
		return errNotInstalled
	}
	return errors.Join(d.nft.Check(ctx), d.options.pins().verify(d.programs), d.maps.spotCheck())
}

// List returns the frontends of the nftables table, merged with those in the hooks' maps.
func (d *Dataplane) List(ctx context.Context) ([]service.Listing, error) {
	all, err := d.nft.List(ctx)
	if err != nil {
		return nil, err
	}
	inMaps, err := d.options.pins().list()
	if err != nil {
		return nil, fmt.Errorf("read the socket hooks' maps: %w", err)
	}
	return service.Normalize(append(all, inMaps...)), nil
}

// Cleanup removes the hooks, their maps and the nftables table.
func (d *Dataplane) Cleanup(ctx context.Context) error {
	return errors.Join(d.RemoveHooks(), d.nft.Cleanup(ctx))
}

// RemoveHooks removes the hooks and their maps, so that nftables serves all traffic.
func (d *Dataplane) RemoveHooks() error {
	d.closeMaps()
	return d.options.pins().remove()
}

// RemoveStock removes the tables of kube-proxy's nftables mode.
func (d *Dataplane) RemoveStock(ctx context.Context) error { return d.nft.RemoveStock(ctx) }
