package ebpf

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"keelson/network/proxy/service"
)

// mapsFolder is named for the layout of the maps. A version with another layout fills
// maps of its own while the old ones are in use, and then updates the links.
const mapsFolder = "maps-v1"

// pins is the folder in the BPF file system that holds the links and the maps.
type pins string

func (o Options) pins() pins {
	if o.Pins != "" {
		return pins(o.Pins)
	}
	// A kernel without cookies is refused by Supported, so it has no pins to find.
	cookie, _ := namespaceCookie()
	return pins(fmt.Sprint("/sys/fs/bpf/keelson-", cookie))
}

// Installed reports whether the hooks' maps are pinned.
func Installed(options Options) bool {
	_, err := os.Stat(options.pins().path(mapsFolder))
	return err == nil
}

func (p pins) path(names ...string) string {
	return filepath.Join(string(p), filepath.Join(names...))
}

func hasFilesystem(path string, magic uint32) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && uint32(stat.Type) == magic
}

// load loads the programs. They use the pinned maps, or new ones that it pins.
func (p pins) load(options Options) (*hooksObjects, error) {
	if parent := p.path(".."); !hasFilesystem(parent, unix.BPF_FS_MAGIC) {
		if err := unix.Mount("bpf", parent, "bpf", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=700"); err != nil {
			return nil, fmt.Errorf("mount the BPF file system on %s: %w", parent, err)
		}
	}
	if err := errors.Join(os.MkdirAll(p.path(mapsFolder), 0o700), os.MkdirAll(p.path(linksFolder), 0o700)); err != nil {
		return nil, err
	}
	spec, err := loadHooks()
	if err != nil {
		return nil, err
	}
	if options.HostNamespaceOnly {
		cookie, err := namespaceCookie()
		if err != nil {
			return nil, err
		}
		if err := spec.Variables["only_namespace"].Set(cookie); err != nil {
			return nil, err
		}
	}
	objects := &hooksObjects{}
	if err := spec.LoadAndAssign(objects, &ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: p.path(mapsFolder)}}); err != nil {
		return nil, fmt.Errorf("load the socket hooks, with their maps in %s: %w", p.path(mapsFolder), err)
	}
	return objects, nil
}

func (p pins) removeOtherVersions() error {
	entries, err := os.ReadDir(string(p))
	for _, entry := range entries {
		if name := entry.Name(); name != mapsFolder && name != linksFolder {
			err = errors.Join(err, os.RemoveAll(p.path(name)))
		}
	}
	return err
}

// remove detaches the hooks, and unpins their maps. After unpinning alone, the kernel would detach them a little later.
func (p pins) remove() error {
	if !hasFilesystem(string(p), unix.BPF_FS_MAGIC) {
		return nil
	}
	entries, err := os.ReadDir(p.path(linksFolder))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	var failure error
	for _, entry := range entries {
		failure = errors.Join(failure, withLink(p.path(linksFolder, entry.Name()), link.Link.Detach))
	}
	if failure != nil {
		return failure
	}
	return os.RemoveAll(string(p))
}

// open returns a pinned map, or an error that is fs.ErrNotExist.
func (p pins) open(name string) (*ebpf.Map, error) {
	path := p.path(mapsFolder, name)
	if _, err := os.Stat(path); err != nil {
		return nil, err // checked first, because the kernel may lack bpf()
	}
	return ebpf.LoadPinnedMap(path, nil)
}

// list returns the frontends in the pinned maps.
func (p pins) list() (all []service.Listing, _ error) {
	frontends, err := p.open("frontends")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = frontends.Close() }()
	backends, err := p.open("backends")
	if err != nil {
		return nil, err
	}
	defer func() { _ = backends.Close() }()

	lists := map[uint64][]netip.AddrPort{}
	err = forEach(backends, func(key hooksSlot, backend hooksEndpoint) {
		lists[key.List] = append(lists[key.List], backend.addrPort())
	})
	err = errors.Join(err, forEach(frontends, func(key hooksEndpoint, list hooksList) {
		all = append(all, service.Listing{Address: service.AddressOf(key.addrPort(), service.TCP), Backends: lists[list.Id]})
	}))
	return all, err
}
