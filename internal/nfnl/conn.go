package nfnl

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrAbsent says that the kernel has no nf_tables, and so no tables.
var ErrAbsent = errors.New("the kernel has no nf_tables (CONFIG_NF_TABLES)")

// A Conn is a netlink socket, opened on first use in the caller's network
// namespace. Keep it open between commits: closing it after a deletion blocks
// until the kernel has freed what was deleted.
//
// The kernel handles a request within the call that sends it, so no call waits for a reply.
type Conn struct{ socket *os.File }

// Close releases the socket. The next use opens another.
func (c *Conn) Close() {
	if c.socket != nil {
		_ = c.socket.Close()
		c.socket = nil
	}
}

func (c *Conn) open() error {
	if c.socket != nil {
		return nil
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return ErrAbsent
	} else if err != nil {
		return fmt.Errorf("open a netlink socket: %w", err)
	}
	c.socket = os.NewFile(uintptr(fd), "netlink")
	// Without this option, an error reply includes the whole request.
	return unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
}

func (c *Conn) send(request []byte) error {
	if err := c.open(); err != nil {
		return err
	}
	defer runtime.KeepAlive(c.socket)
	fd := int(c.socket.Fd())
	// A transaction must fit in one datagram. SO_SNDBUFFORCE is not permitted in a user namespace.
	if size := len(request) + 1<<16; unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size); err != nil {
			return err
		}
	}
	if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return fmt.Errorf("send %d bytes to nf_tables: %w", len(request), err)
	}
	return nil
}

// receive visits the waiting replies, until there is none or visit returns false.
func (c *Conn) receive(size int, visit func(syscall.NetlinkMessage) bool) error {
	defer runtime.KeepAlive(c.socket)
	buffer := make([]byte, size)
	for {
		n, _, err := unix.Recvfrom(int(c.socket.Fd()), buffer, unix.MSG_DONTWAIT)
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		replies, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return err
		}
		for _, reply := range replies {
			if !visit(reply) {
				return nil
			}
		}
	}
}

func replyError(reply syscall.NetlinkMessage) error {
	if kind := reply.Header.Type; (kind == unix.NLMSG_ERROR || kind == unix.NLMSG_DONE) && len(reply.Data) >= 4 {
		if code := int32(binary.NativeEndian.Uint32(reply.Data)); code < 0 {
			return unix.Errno(-code)
		}
	}
	return nil
}

// Commit applies a transaction.
func (c *Conn) Commit(ctx context.Context, t *Transaction) error {
	return c.submit(ctx, t, message(unix.NFNL_MSG_BATCH_END, 0, 0, 0, nil))
}

// Try returns the error that Commit would, and changes nothing: the kernel aborts a batch that has no end.
func (c *Conn) Try(ctx context.Context, t *Transaction) error { return c.submit(ctx, t, nil) }

func (c *Conn) submit(ctx context.Context, t *Transaction, end []byte) error {
	if err := errors.Join(ctx.Err(), t.err); err != nil || t.Empty() {
		return err
	}
	begin := message(unix.NFNL_MSG_BATCH_BEGIN, 0, 0, 0, nil)
	if err := c.send(slices.Concat(slices.Concat([][]byte{begin}, t.messages, [][]byte{end})...)); err != nil {
		return err
	}
	// No message asks for an acknowledgement, so any reply is an error.
	var kernelErr error
	keepFirstError := func(reply syscall.NetlinkMessage) bool {
		description := "commit"
		if i := int(reply.Header.Seq) - 1; i >= 0 && i < len(t.descriptions) {
			description = t.descriptions[i]
		}
		if err := replyError(reply); err != nil {
			kernelErr = fmt.Errorf("nftables table %s: %s: %w", t.Table.Name, description, err)
		}
		return kernelErr == nil
	}
	err := c.receive(1024, keepFirstError)
	if errors.Is(err, unix.ENOBUFS) {
		_ = c.receive(1024, keepFirstError) // the errors overflowed the socket's buffer, but the first is still in it
	}
	if kernelErr != nil {
		err = kernelErr
	}
	if err != nil {
		c.Close()
	}
	return err
}

// Generation returns the rule set's generation ID, which each transaction in the network
// namespace raises by one. It is also the cheapest way to learn of ErrAbsent.
func Generation() (uint32, error) {
	var c Conn
	defer c.Close()
	return c.Generation()
}

// Generation reads the generation ID through this socket.
func (c *Conn) Generation() (uint32, error) {
	if err := c.send(message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0, 0, 0, nil)); err != nil {
		return 0, err
	}
	var id Attributes
	var kernelErr error
	err := c.receive(1024, func(reply syscall.NetlinkMessage) bool {
		if kernelErr = replyError(reply); kernelErr == nil && len(reply.Data) > 4 {
			id = Attributes(reply.Data[4:]).Find(unix.NFTA_GEN_ID)
		}
		return false
	})
	if errors.Is(kernelErr, unix.EINVAL) {
		return 0, ErrAbsent // nfnetlink's answer for a subsystem that it lacks
	} else if err = errors.Join(err, kernelErr); err != nil {
		return 0, fmt.Errorf("read the nftables generation: %w", err)
	} else if len(id) != 4 {
		return 0, errors.New("read the nftables generation: the reply has none")
	}
	return uint32(id.Uint()), nil
}
