package main

import (
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// clientCommand makes this program the client. It has to be a process on the node, since socket
// hooks serve the node's cgroup, and not whoever enters its network namespace.
const clientCommand = "client"

const replyLimit = 10 * time.Second

// An order tells the client to call these addresses in turn, until one fails.
type order struct {
	Addresses    []netip.AddrPort
	ConnectLimit time.Duration
}

type outcome struct {
	Replies []reply
	Failure string // of the call that follows the replies, if any
}

type reply struct {
	From    netip.Addr // as the backend itself says
	Connect time.Duration
}

func runClient(in io.Reader, out io.Writer) error {
	orders, outcomes := gob.NewDecoder(in), gob.NewEncoder(out)
	for {
		var o order
		if err := orders.Decode(&o); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		var done outcome
		for _, address := range o.Addresses {
			r, err := call(address, o.ConnectLimit)
			if err != nil {
				done.Failure = fmt.Sprintf("call %s: %v", address, err)
				break
			}
			done.Replies = append(done.Replies, r)
		}
		if err := outcomes.Encode(done); err != nil {
			return err
		}
	}
}

// call uses bare system calls: Go's poller would add more than the differences being measured.
func call(address netip.AddrPort, connectLimit time.Duration) (r reply, err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return r, err
	}
	defer func() { _ = unix.Close(fd) }()
	// Closing with a reset leaves no socket in TIME_WAIT to slow later calls.
	if err := unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}); err != nil {
		return r, err
	}
	to := &unix.SockaddrInet4{Addr: address.Addr().As4(), Port: int(address.Port())}
	start := time.Now()
	if err = unix.Connect(fd, to); errors.Is(err, unix.EINPROGRESS) {
		err = awaitEvent(fd, unix.POLLOUT, connectLimit)
	}
	r.Connect = time.Since(start)
	if err != nil {
		return r, err
	}
	// A refusal shows in the read.
	if err := awaitEvent(fd, unix.POLLIN, replyLimit); err != nil {
		return r, err
	}
	var from [4]byte
	if n, err := unix.Read(fd, from[:]); err != nil {
		return r, err
	} else if n < len(from) {
		return r, io.ErrUnexpectedEOF
	}
	r.From = netip.AddrFrom4(from)
	return r, nil
}

func awaitEvent(fd int, event int16, limit time.Duration) error {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, int(limit.Milliseconds()))
		if err == nil && n == 0 {
			return os.ErrDeadlineExceeded
		}
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// answer tells each caller the address at which it arrived, until the listener is closed.
func answer(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue // the client reports the missing reply
		}
		go func() {
			_, _ = conn.Write(conn.LocalAddr().(*net.TCPAddr).IP.To4())
			_, _ = conn.Read(make([]byte, 1)) // until the client closes
			_ = conn.Close()
		}()
	}
}
