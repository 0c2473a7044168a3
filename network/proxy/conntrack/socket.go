package conntrack

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"

	"keelson/internal/ipfamily"
	"keelson/internal/nfnl"
)

const (
	headerSize = unix.NLMSG_HDRLEN + 4 // with struct nfgenmsg
	// replySize is the most that the kernel puts in one datagram of a dump.
	replySize = 32 << 10
)

// A socket is a ctnetlink socket that reuses its two buffers. The netlink library allocates 64 KiB for each reply,
// which for a large table is gigabytes of garbage.
type socket struct {
	fd             int
	request, reply []byte // reply is nil until it is open
}

func (s *socket) open() (err error) {
	if s.fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER); err != nil {
		return err
	}
	s.reply = make([]byte, replySize)
	return unix.SetsockoptTimeval(s.fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 10})
}

func (s *socket) close() {
	if s.reply != nil {
		_ = unix.Close(s.fd)
	}
}

// execute sends a request for a dump or an acknowledgement, and calls visit with the attributes of each entry in the
// reply. They are valid only during that call.
func (s *socket) execute(family ipfamily.Family, kind, flags uint16, attributes []byte, visit func(nfnl.Attributes) error) error {
	var header [headerSize]byte
	binary.NativeEndian.PutUint32(header[:], uint32(headerSize+len(attributes)))
	binary.NativeEndian.PutUint16(header[4:], unix.NFNL_SUBSYS_CTNETLINK<<8|kind)
	binary.NativeEndian.PutUint16(header[6:], unix.NLM_F_REQUEST|flags)
	if header[unix.NLMSG_HDRLEN] = unix.AF_INET; family == ipfamily.IPv6 {
		header[unix.NLMSG_HDRLEN] = unix.AF_INET6
	}
	s.request = append(append(s.request[:0], header[:]...), attributes...)
	if _, err := unix.Write(s.fd, s.request); err != nil {
		return err
	}
	for {
		size, err := unix.Read(s.fd, s.reply)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		}
		for rest := s.reply[:size]; len(rest) >= headerSize; {
			length := int(binary.NativeEndian.Uint32(rest))
			if length < headerSize || length > len(rest) {
				return errors.New("the kernel's reply was cut short")
			}
			if kind := binary.NativeEndian.Uint16(rest[4:]); kind == unix.NLMSG_DONE || kind == unix.NLMSG_ERROR {
				if code := int32(binary.NativeEndian.Uint32(rest[unix.NLMSG_HDRLEN:])); code < 0 {
					return unix.Errno(-code)
				}
				return nil
			}
			if err := visit(rest[headerSize:length]); err != nil {
				return err
			}
			rest = rest[min((length+3)&^3, len(rest)):]
		}
	}
}
