package nfnl

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"
)

// ErrAbsent says that the kernel has no nf_tables, and so no tables.
var ErrAbsent = errors.New("the kernel has no nf_tables (CONFIG_NF_TABLES)")

// These bound one datagram of a dump, and of the reply to any other request.
const dumpReply, shortReply = 64 << 10, 1024

// A Conn is a netfilter netlink socket, opened on first use in the caller's network namespace. Keep it
// open between commits: closing it after a deletion blocks until the kernel has freed what was deleted.
//
// The kernel handles a request within the call that sends it, so no call waits for a reply. The buffers are
// reused: the netlink libraries allocate 64 KiB for each reply, which for a large conntrack table is gigabytes.
type Conn struct {
	socket         *os.File
	request, reply []byte
}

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
	// Without NETLINK_CAP_ACK, an error reply includes the whole request.
	return errors.Join(unix.SetNonblock(fd, true), unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1))
}

func (c *Conn) send(request []byte) error {
	defer runtime.KeepAlive(c.socket)
	if _, err := unix.Write(int(c.socket.Fd()), request); err != nil {
		return fmt.Errorf("send %d bytes to netfilter: %w", len(request), err)
	}
	return nil
}

// A reply is one message from the kernel. It is valid only while it is being visited.
type reply struct {
	kind       uint16
	sequence   int
	family     uint8
	attributes Attributes
	err        error
}

// receive visits the waiting replies, until there is none or visit returns false. size bounds a datagram.
func (c *Conn) receive(size int, visit func(reply) bool) error {
	defer runtime.KeepAlive(c.socket)
	if len(c.reply) < size {
		c.reply = make([]byte, size)
	}
	for {
		n, err := unix.Read(int(c.socket.Fd()), c.reply[:size])
		if errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
		for m := c.reply[:n]; len(m) >= headerSize; {
			length := int(binary.NativeEndian.Uint32(m))
			if length < headerSize || length > len(m) {
				return errors.New("the kernel's reply was cut short")
			}
			r := reply{binary.NativeEndian.Uint16(m[4:]), int(binary.NativeEndian.Uint32(m[8:])), m[unix.NLMSG_HDRLEN], m[headerSize:length], nil}
			if code := int32(binary.NativeEndian.Uint32(m[unix.NLMSG_HDRLEN:])); code < 0 && (r.kind == unix.NLMSG_ERROR || r.kind == unix.NLMSG_DONE) {
				r.err = unix.Errno(-code)
			}
			if !visit(r) {
				return nil
			}
			m = m[min((length+3)&^3, len(m)):]
		}
	}
}

// Request sends one message to the subsystem in the high byte of kind, and visits the objects of the reply.
// They are valid only during that call. If visit ends a dump early by returning false, close the Conn.
func (c *Conn) Request(kind, flags uint16, family uint8, attributes Attributes, visit func(family uint8, object Attributes) bool) error {
	if err := c.open(); err != nil {
		return err
	}
	c.request = appendMessage(c.request[:0], kind, flags, 0, family, attributes)
	if err := c.send(c.request); err != nil {
		return err
	}
	size := shortReply
	if flags == unix.NLM_F_DUMP {
		size = dumpReply
	}
	var kernelErr error
	err := c.receive(size, func(r reply) bool {
		kernelErr = r.err
		return r.kind >= unix.NLMSG_MIN_TYPE && visit(r.family, r.attributes)
	})
	return cmp.Or(err, kernelErr)
}

// Commit applies a transaction.
func (c *Conn) Commit(ctx context.Context, t *Transaction) error {
	return c.submit(ctx, t, appendMessage(nil, unix.NFNL_MSG_BATCH_END, 0, 0, 0, nil))
}

// Try returns the error that Commit would, and changes nothing: the kernel aborts a batch that has no end.
// Before Linux 5.10, it misses a rule that does not suit its hook.
func (c *Conn) Try(ctx context.Context, t *Transaction) error { return c.submit(ctx, t, nil) }

func (c *Conn) submit(ctx context.Context, t *Transaction, end []byte) error {
	if err := errors.Join(ctx.Err(), t.err); err != nil || t.Empty() {
		return err
	}
	if err := c.open(); err != nil {
		return err
	}
	begin := appendMessage(nil, unix.NFNL_MSG_BATCH_BEGIN, 0, 0, 0, nil)
	batch := slices.Concat(slices.Concat([][]byte{begin}, t.messages, [][]byte{end})...)
	// A transaction must fit in one datagram. SO_SNDBUFFORCE is not permitted in a user namespace.
	if fd, size := int(c.socket.Fd()), len(batch)+1<<16; unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, size) != nil {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size); err != nil {
			return err
		}
	}
	if err := c.send(batch); err != nil {
		return err
	}
	// No message asks for an acknowledgement, so any reply is an error.
	var kernelErr error
	keepFirstError := func(r reply) bool {
		description := "commit"
		if i := r.sequence - 1; i >= 0 && i < len(t.descriptions) {
			description = t.descriptions[i]
		}
		if r.err != nil {
			kernelErr = fmt.Errorf("nftables table %s: %s: %w", t.Table.Name, description, r.err)
		}
		return kernelErr == nil
	}
	err := c.receive(shortReply, keepFirstError)
	if errors.Is(err, unix.ENOBUFS) {
		_ = c.receive(shortReply, keepFirstError) // the errors overflowed the socket's buffer, but the first is still in it
	}
	if err = cmp.Or(kernelErr, err); err != nil {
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
	var id Attributes
	err := c.Request(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0, 0, nil, func(_ uint8, object Attributes) bool {
		id = object.Find(unix.NFTA_GEN_ID)
		return false
	})
	if errors.Is(err, ErrAbsent) || errors.Is(err, unix.EINVAL) { // nfnetlink's answer for a subsystem that it lacks
		return 0, ErrAbsent
	} else if err != nil {
		return 0, fmt.Errorf("read the nftables generation: %w", err)
	} else if len(id) != 4 {
		return 0, errors.New("read the nftables generation: the reply has none")
	}
	return uint32(id.Uint()), nil
}
