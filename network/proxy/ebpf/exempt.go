package ebpf

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"keelson/internal/netns"
)

// Exemptions remembers exempt network namespaces, so that they can be written to
// maps that are created later. The zero value has none.
type Exemptions struct {
	cookies sync.Map // by the namespace's path
}

// add records a namespace, and forgets those that no longer exist.
func (e *Exemptions) add(namespace string, cookie uint64) {
	for path, old := range e.cookies.Range {
		if _, err := os.Stat(path.(string)); errors.Is(err, os.ErrNotExist) {
			e.cookies.CompareAndDelete(path, old)
		}
	}
	e.cookies.Store(namespace, cookie)
}

func (e *Exemptions) writeTo(exempt *ebpf.Map) error {
	if e == nil {
		return nil
	}
	for path, cookie := range e.cookies.Range {
		if err := exempt.Put(cookie, uint8(1)); err != nil {
			return fmt.Errorf("exempt network namespace %s from the socket hook: %w", path, err)
		}
	}
	return nil
}

// Exempt leaves all connections from one network namespace, such as /proc/PID/ns/net,
// to nftables, so that a service mesh there sees Services' addresses. The exemption
// is kept in the pinned map, and in options.Exemptions if that is set.
func Exempt(options Options, namespace string) error {
	var cookie uint64
	err := netns.Do(namespace, func() (err error) {
		cookie, err = namespaceCookie()
		return err
	})
	if errors.Is(err, unix.ENOPROTOOPT) {
		return nil // a kernel without cookies never has hooks
	} else if err != nil {
		return fmt.Errorf("identify network namespace %s: %w", namespace, err)
	}
	// Replace pins the map and then reads the exemptions, so either it or this call writes the cookie.
	if options.Exemptions != nil {
		options.Exemptions.add(namespace, cookie)
	}
	exempt, err := options.pins().open("exempt")
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err == nil {
		err = errors.Join(exempt.Put(cookie, uint8(1)), exempt.Close())
	}
	if err != nil {
		return fmt.Errorf("exempt network namespace %s from the socket hook: %w", namespace, err)
	}
	return nil
}

// namespaceCookie identifies the calling thread's network namespace.
func namespaceCookie() (uint64, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
}
