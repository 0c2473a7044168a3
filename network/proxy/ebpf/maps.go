package ebpf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"keelson/network/proxy/service"
)

// hookMaps are the two BPF maps from which the hook picks a backend.
type hookMaps struct {
	frontends, backends *ebpf.Map
	// lists is a copy of the frontends map.
	lists  map[hooksEndpoint]hooksList
	lastID uint64
	warned bool
}

// load reads the maps as an earlier process left them. It deletes the backends of
// any list that the process was writing or deleting when it was killed.
func (m *hookMaps) load() error {
	m.lists = map[hooksEndpoint]hooksList{}
	live := map[uint64]bool{}
	err := forEach(m.frontends, func(key hooksEndpoint, list hooksList) {
		m.lists[key], live[list.Id], m.lastID = list, true, max(m.lastID, list.Id)
	})
	if err != nil {
		return err
	}
	var orphans []hooksSlot
	err = forEach(m.backends, func(key hooksSlot, _ hooksEndpoint) {
		if !live[key.List] {
			orphans = append(orphans, key)
		}
	})
	return errors.Join(err, m.deleteBackends(orphans))
}

// set writes a new list of backends and then points the frontend at it, so that no
// connection sees half a change. A frontend that does not fit is left to nftables.
func (m *hookMaps) set(key hooksEndpoint, backends []service.Backend) error {
	m.lastID++
	list := hooksList{Id: m.lastID, Length: uint64(len(backends))}
	values := make([]hooksEndpoint, len(backends))
	for i, backend := range backends {
		values[i] = endpoint(backend.IP, backend.Port)
	}
	_, err := m.backends.BatchUpdate(backendKeys(list), values, nil)
	if err == nil {
		err = m.frontends.Put(&key, &list)
	}
	if errors.Is(err, unix.E2BIG) {
		if !m.warned {
			m.warned = true
			slog.Warn("The socket hook's maps are full; nftables serves the frontends that do not fit",
				"maxFrontends", m.frontends.MaxEntries(), "maxBackends", m.backends.MaxEntries())
		}
		return errors.Join(m.deleteBackends(backendKeys(list)), m.remove(key))
	} else if err != nil {
		return fmt.Errorf("give %s to the socket hook: %w", key.addrPort(), err)
	}
	old := m.lists[key]
	m.lists[key] = list
	return m.deleteBackends(backendKeys(old))
}

func (m *hookMaps) remove(key hooksEndpoint) error {
	list, ok := m.lists[key]
	if !ok {
		return nil
	}
	if err := m.frontends.Delete(&key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("take %s from the socket hook: %w", key.addrPort(), err)
	}
	delete(m.lists, key)
	return m.deleteBackends(backendKeys(list))
}

func (m *hookMaps) deleteBackends(keys []hooksSlot) error {
	for i := range keys {
		if err := m.backends.Delete(&keys[i]); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return fmt.Errorf("take a backend from the socket hook: %w", err)
		}
	}
	return nil
}

// spotCheck looks up one frontend at random, which is enough to notice emptied maps.
func (m *hookMaps) spotCheck() error {
	for key, want := range m.lists {
		var list hooksList
		var backend hooksEndpoint
		if m.frontends.Lookup(&key, &list) != nil || list != want || m.backends.Lookup(&hooksSlot{List: list.Id}, &backend) != nil {
			return fmt.Errorf("the socket hook's maps have lost %s", key.addrPort())
		}
		break
	}
	return nil
}

func backendKeys(list hooksList) []hooksSlot {
	all := make([]hooksSlot, list.Length)
	for i := range all {
		all[i] = hooksSlot{List: list.Id, Index: uint64(i)}
	}
	return all
}

func forEach[K, V any](m *ebpf.Map, visit func(K, V)) error {
	const batch = 1024
	var cursor ebpf.MapBatchCursor
	keys, values := make([]K, batch), make([]V, batch)
	for {
		n, err := m.BatchLookup(&cursor, keys, values, nil)
		for i := range n {
			visit(keys[i], values[i])
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read map %s: %w", m, err)
		}
	}
}

func endpoint(ip netip.Addr, port uint16) hooksEndpoint {
	e := hooksEndpoint{Port: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port))}
	bytes := ip.As16()
	for i := range e.Ip {
		e.Ip[i] = binary.NativeEndian.Uint32(bytes[4*i:])
	}
	return e
}

func (e hooksEndpoint) addrPort() netip.AddrPort {
	var bytes [16]byte
	for i, word := range e.Ip {
		binary.NativeEndian.PutUint32(bytes[4*i:], word)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(bytes).Unmap(), binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, e.Port)))
}
