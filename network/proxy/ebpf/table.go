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

// A table keeps the two maps from which the hook picks a backend.
type table struct {
	frontends, backends *ebpf.Map
	// lists mirrors the frontends map.
	lists  map[hooksEndpoint]hooksList
	lastID uint64
	warned bool
}

func (t *table) close() { _ = errors.Join(t.frontends.Close(), t.backends.Close()) }

// adopt reads what an earlier process left, and deletes any list that it was
// killed in the middle of writing or deleting.
func (t *table) adopt() error {
	t.lists = map[hooksEndpoint]hooksList{}
	live := map[uint64]bool{}
	err := each(t.frontends, func(key hooksEndpoint, list hooksList) {
		t.lists[key], live[list.Id], t.lastID = list, true, max(t.lastID, list.Id)
	})
	if err != nil {
		return err
	}
	var orphans []hooksSlot
	err = each(t.backends, func(slot hooksSlot, _ hooksEndpoint) {
		if !live[slot.List] {
			orphans = append(orphans, slot)
		}
	})
	return errors.Join(err, t.deleteSlots(orphans))
}

// set writes a new list and then points the frontend at it, so that no connection
// sees half a change. A frontend that does not fit is left to nftables.
func (t *table) set(key hooksEndpoint, backends []service.Backend) error {
	t.lastID++
	list := hooksList{Id: t.lastID, Length: uint64(len(backends))}
	values := make([]hooksEndpoint, len(backends))
	for i, backend := range backends {
		values[i] = endpoint(backend.IP, backend.Port)
	}
	_, err := t.backends.BatchUpdate(slots(list), values, nil)
	if err == nil {
		err = t.frontends.Put(&key, &list)
	}
	if errors.Is(err, unix.E2BIG) {
		if !t.warned {
			t.warned = true
			slog.Warn("The socket hook's maps are full; nftables serves the frontends that do not fit",
				"maxFrontends", t.frontends.MaxEntries(), "maxBackends", t.backends.MaxEntries())
		}
		return errors.Join(t.deleteSlots(slots(list)), t.remove(key))
	} else if err != nil {
		return fmt.Errorf("give %s to the socket hook: %w", key.addrPort(), err)
	}
	old := t.lists[key]
	t.lists[key] = list
	return t.deleteSlots(slots(old))
}

func (t *table) remove(key hooksEndpoint) error {
	list, ok := t.lists[key]
	if !ok {
		return nil
	}
	if err := t.frontends.Delete(&key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
		return fmt.Errorf("take %s from the socket hook: %w", key.addrPort(), err)
	}
	delete(t.lists, key)
	return t.deleteSlots(slots(list))
}

func (t *table) deleteSlots(doomed []hooksSlot) error {
	for i := range doomed {
		if err := t.backends.Delete(&doomed[i]); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
			return fmt.Errorf("take a backend from the socket hook: %w", err)
		}
	}
	return nil
}

// sample looks up one frontend at random, which is enough to notice emptied maps.
func (t *table) sample() error {
	for key, want := range t.lists {
		var list hooksList
		var backend hooksEndpoint
		if t.frontends.Lookup(&key, &list) != nil || list != want || t.backends.Lookup(&hooksSlot{List: list.Id}, &backend) != nil {
			return fmt.Errorf("the socket hook's maps have lost %s", key.addrPort())
		}
		break
	}
	return nil
}

func slots(list hooksList) []hooksSlot {
	all := make([]hooksSlot, list.Length)
	for i := range all {
		all[i] = hooksSlot{List: list.Id, Index: uint64(i)}
	}
	return all
}

// each visits a map's entries.
func each[K, V any](m *ebpf.Map, visit func(K, V)) error {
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
