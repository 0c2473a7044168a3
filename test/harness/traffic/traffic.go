// Package traffic owns the requests that the Service tests send, and the server
// that answers each with its name. Both run in pods, and in the tests themselves.
package traffic

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"time"
)

const (
	// A refused connection fails at once, and a dropped one never completes, so the limit can be long.
	tcpLimit = 15 * time.Second
	udpLimit = 200 * time.Millisecond
	interval = 10 * time.Millisecond
)

// A Kind is a way of sending requests.
type Kind string

// The kinds of stream.
const (
	Fresh Kind = "fresh" // a new TCP connection for each request
	Held  Kind = "held"  // one TCP connection, never made again
	UDP   Kind = "udp"   // one UDP socket, and so one source port
)

// A Dial opens connections from some place in the network.
type Dial func(ctx context.Context, network, address string) (net.Conn, error)

// Ask makes one request on a new TCP connection, and returns who answered.
func Ask(ctx context.Context, dial Dial, address string) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, tcpLimit)
	defer cancel()
	conn, err := dial(ctx, "tcp", address)
	if err != nil {
		return "", err
	}
	defer func() { _ = conn.Close() }()
	return exchange(conn, tcpLimit)
}

func exchange(conn net.Conn, limit time.Duration) (string, error) {
	if err := conn.SetDeadline(time.Now().Add(limit)); err != nil {
		return "", err
	}
	if _, err := conn.Write([]byte{'?'}); err != nil {
		return "", err
	}
	// A name is written whole, and fits in one packet.
	name := make([]byte, 256)
	n, err := conn.Read(name)
	return string(name[:n]), err
}

// A Tally counts the replies and failures of a stream so far.
type Tally struct {
	Replies      int
	Last         string // who gave the latest reply
	Failures     int
	FirstFailure string
}

// A Load is a set of streams that run side by side. The zero value has none.
type Load struct {
	mu      sync.Mutex
	tallies map[string]Tally
}

// Tallies returns the tally of each stream, by its kind and address.
func (l *Load) Tallies() map[string]Tally {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.tallies)
}

// Start adds a stream, which sends requests until ctx ends.
func (l *Load) Start(ctx context.Context, dial Dial, kind Kind, address string) {
	stream := fmt.Sprint(kind, " to ", address)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tallies == nil {
		l.tallies = map[string]Tally{}
	}
	l.tallies[stream] = Tally{}
	go send(ctx, dial, kind, address, func(name string, err error) { l.record(stream, name, err) })
}

func (l *Load) record(stream, name string, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	tally := l.tallies[stream]
	if err == nil {
		tally.Replies, tally.Last = tally.Replies+1, name
	} else if tally.Failures++; tally.Failures == 1 {
		tally.FirstFailure = fmt.Sprintf("at %s: %v", time.Now().Format("15:04:05.000"), err)
	}
	l.tallies[stream] = tally
}

func send(ctx context.Context, dial Dial, kind Kind, address string, record func(string, error)) {
	request := func() (string, error) { return Ask(ctx, dial, address) }
	if kind != Fresh {
		network, limit := "tcp", tcpLimit
		if kind == UDP {
			network, limit = "udp", udpLimit
		}
		conn, err := dial(ctx, network, address)
		if err != nil {
			record("", err)
			return
		}
		defer func() { _ = conn.Close() }()
		request = func() (string, error) { return exchange(conn, limit) }
	}
	for ; ctx.Err() == nil; time.Sleep(interval) {
		record(request())
	}
}

// Serve answers on a TCP and a UDP port with name, and calls asked for each request.
// It returns only if it fails.
func Serve(port int, name string, asked func()) error {
	listener, tcpErr := net.Listen("tcp4", fmt.Sprint(":", port))
	socket, udpErr := net.ListenPacket("udp4", fmt.Sprint(":", port))
	if err := errors.Join(tcpErr, udpErr); err != nil {
		return err
	}
	go func() {
		for request := make([]byte, 1); ; {
			if _, client, err := socket.ReadFrom(request); err == nil {
				asked()
				_, _ = socket.WriteTo([]byte(name), client) // the client counts the loss
			}
		}
	}()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go answer(conn, name, asked)
	}
}

func answer(conn net.Conn, name string, asked func()) {
	defer func() { _ = conn.Close() }()
	for request := make([]byte, 1); ; {
		if _, err := conn.Read(request); err != nil {
			return
		}
		asked()
		_, _ = conn.Write([]byte(name)) // the next read fails too
	}
}
