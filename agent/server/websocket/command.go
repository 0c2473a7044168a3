package websocket

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	gorilla "github.com/gorilla/websocket"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// maxStatus bounds the runtime's report of how a command ended.
const maxStatus = 1 << 20

// pingInterval is how often the runtime is pinged, so that its idle timeout does not end a quiet session. A client of
// SPDY does the same.
const pingInterval = 5 * time.Second

// Streams are the streams of an exec or attach session.
type Streams struct{ Stdin, Stdout, Stderr, TTY bool }

// IsCommand reports whether a request offers v5.channel.k8s.io, the first version that can close stdin.
func IsCommand(r *http.Request) bool {
	return gorilla.IsWebSocketUpgrade(r) && slices.Contains(gorilla.Subprotocols(r), remotecommand.StreamProtocolV5Name)
}

// A command has the runtime's streams, by the number of the WebSocket channel that each stands for.
type command struct {
	streams map[byte]httpstream.Stream
	buffer  []byte
}

// Command serves exec or attach. streams must be those that the runtime was told of, since it waits for them all. If
// Command fails, it has written nothing.
func Command(w http.ResponseWriter, r *http.Request, runtime Runtime, streams Streams) error {
	// v4 over SPDY has the same messages for a new terminal size and for the exit code, so they pass unchanged.
	backend, _, err := runtime.dial(r.Context(), remotecommand.StreamProtocolV4Name)
	if err != nil {
		return err
	}
	// Closing the SPDY session would write to the runtime, and wait if that has stopped reading.
	defer func() { _ = backend.Close() }()
	session, err := spdy.NewClientConnectionWithPings(backend, pingInterval)
	if err != nil {
		return err
	}
	c := command{streams: map[byte]httpstream.Stream{}, buffer: make([]byte, bufferSize)}
	for _, stream := range []struct {
		channel byte
		kind    string
		wanted  bool
	}{
		{remotecommand.StreamErr, v1.StreamTypeError, true},
		{remotecommand.StreamStdIn, v1.StreamTypeStdin, streams.Stdin},
		{remotecommand.StreamStdOut, v1.StreamTypeStdout, streams.Stdout},
		{remotecommand.StreamStdErr, v1.StreamTypeStderr, streams.Stderr},
		{remotecommand.StreamResize, v1.StreamTypeResize, streams.TTY},
	} {
		if !stream.wanted {
			continue
		}
		if c.streams[stream.channel], err = session.CreateStream(http.Header{v1.StreamType: {stream.kind}}); err != nil {
			c.discard()
			return fmt.Errorf("open the stream %s: %w", stream.kind, err)
		}
	}
	serve(w, r, remotecommand.StreamProtocolV5Name, backend, c.receive, c.send)
	c.discard()
	return nil
}

// discard drops what the runtime has sent and nobody will read. The session's goroutines end only after that.
func (c command) discard() {
	for _, stream := range c.streams {
		if stream != nil {
			go func() { _, _ = io.Copy(io.Discard, stream) }()
		}
	}
}

// receive passes on one message from the client. One for a channel that is not open, or no longer, is dropped.
func (c command) receive(message io.Reader) {
	var channel [1]byte
	_, err := io.ReadFull(message, channel[:])
	closing := channel[0] == remotecommand.StreamClose
	if closing {
		_, err = io.ReadFull(message, channel[:])
	}
	stream := c.streams[channel[0]]
	switch {
	case err != nil || stream == nil || channel[0] != remotecommand.StreamStdIn && channel[0] != remotecommand.StreamResize:
	case closing:
		_ = stream.Close()
	default:
		_, _ = io.CopyBuffer(stream, message, c.buffer)
	}
}

// send passes on all the output, and only then the status, at which a client may stop reading.
func (c command) send(client *conn) {
	outputs := slices.DeleteFunc([]byte{remotecommand.StreamStdOut, remotecommand.StreamStdErr}, func(channel byte) bool {
		return c.streams[channel] == nil
	})
	// An empty message on the first channel that is open tells the client that the session has begun.
	if client.write(append(slices.Clone(outputs), remotecommand.StreamErr)[:1]) != nil {
		return
	}
	var copying sync.WaitGroup
	for _, channel := range outputs {
		copying.Go(func() {
			client.copy(c.streams[channel], channel)
			_, _ = io.Copy(io.Discard, c.streams[channel])
		})
	}
	status, _ := io.ReadAll(io.LimitReader(c.streams[remotecommand.StreamErr], maxStatus))
	copying.Wait()
	if !json.Valid(status) {
		// A client takes the lack of a status for an exit code of 0.
		status, _ = json.Marshal(metav1.Status{
			Status: metav1.StatusFailure, Reason: metav1.StatusReasonInternalError, Code: http.StatusInternalServerError,
			Message: "the container runtime ended the stream without an exit status",
		})
	}
	_ = client.write(append([]byte{remotecommand.StreamErr}, status...))
}
