// Package websocket serves the two WebSocket protocols of kubectl on top of SPDY, which the streaming servers of
// containerd and CRI-O speak in every version: v5.channel.k8s.io for exec and attach, and a tunnel for port-forward.
package websocket

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	gorilla "github.com/gorilla/websocket"
)

const (
	// pongInterval is how often an unsolicited pong is sent. While a command does not read its input, the client's
	// pings wait behind that input. These pongs keep the client from giving up, and fail once it has gone.
	pongInterval = 5 * time.Second
	// closeTimeout bounds the wait for the client to answer a close frame.
	closeTimeout = 30 * time.Second
	bufferSize   = 32 << 10
)

// A conn is the client's side of a session.
type conn struct {
	socket  *gorilla.Conn
	writing sync.Mutex
}

// serve accepts a WebSocket, and runs receive for each of the client's messages while send runs. It returns when send
// has, and closes runtime, which must interrupt both functions. Messages are streamed, so their size costs no memory.
func serve(w http.ResponseWriter, r *http.Request, protocol string, runtime io.Closer, receive func(message io.Reader), send func(*conn)) {
	closeRuntime := sync.OnceFunc(func() { _ = runtime.Close() })
	defer closeRuntime()
	upgrader := gorilla.Upgrader{
		Subprotocols: []string{protocol}, WriteBufferSize: bufferSize + 1,
		// The API server passes on the Origin of its own client, and no cookie authenticates a caller here.
		CheckOrigin: func(*http.Request) bool { return true },
	}
	socket, err := upgrader.Upgrade(w, r, nil)
	if err != nil {
		return // Upgrade has responded.
	}
	ctx, end := context.WithCancel(r.Context())
	defer end()
	context.AfterFunc(ctx, func() {
		_ = socket.Close()
		closeRuntime()
	})
	c, pings := &conn{socket: socket}, make(chan string, 1)
	socket.SetPingHandler(func(text string) error {
		select {
		case pings <- text:
		default:
		}
		return nil
	})
	go func() {
		defer end()
		for {
			_, message, err := socket.NextReader()
			if err != nil {
				return
			}
			receive(message)
		}
	}()
	go func() {
		if err := c.pong(ctx, pings); err != gorilla.ErrCloseSent {
			end()
		}
	}()
	send(c)
	closeRuntime()
	// Closing a socket that has unread input resets it, and the client would lose the end of the output.
	defer time.AfterFunc(closeTimeout, end).Stop()
	if socket.WriteControl(gorilla.CloseMessage, gorilla.FormatCloseMessage(gorilla.CloseNormalClosure, ""), time.Time{}) == nil {
		<-ctx.Done()
	}
}

// pong answers pings apart from the reader, so that a client that is slow to read can still write.
func (c *conn) pong(ctx context.Context, pings <-chan string) error {
	for {
		var text string
		select {
		case text = <-pings:
		case <-time.After(pongInterval):
		case <-ctx.Done():
			return ctx.Err()
		}
		if err := c.socket.WriteControl(gorilla.PongMessage, []byte(text), time.Time{}); err != nil {
			return err
		}
	}
}

// write sends one binary message.
func (c *conn) write(message []byte) error {
	c.writing.Lock()
	defer c.writing.Unlock()
	return c.socket.WriteMessage(gorilla.BinaryMessage, message)
}

// copy sends what it reads, in messages that each begin with prefix, until from ends or the client has gone.
func (c *conn) copy(from io.Reader, prefix ...byte) {
	buffer := append(make([]byte, 0, len(prefix)+bufferSize), prefix...)
	for {
		n, err := from.Read(buffer[len(prefix):cap(buffer)])
		if n > 0 && c.write(buffer[:len(prefix)+n]) != nil || err != nil {
			return
		}
	}
}
