package websocket

import (
	"io"
	"net/http"
	"strings"

	gorilla "github.com/gorilla/websocket"
)

// tunnelPrefix, followed by the name of a protocol over SPDY, names the WebSocket protocol that carries it.
const tunnelPrefix = spdyUpgrade + "+"

// IsTunnel reports whether a request asks for SPDY inside a WebSocket.
func IsTunnel(r *http.Request) bool { return len(tunnelled(r)) > 0 }

func tunnelled(r *http.Request) (protocols []string) {
	if !gorilla.IsWebSocketUpgrade(r) {
		return nil
	}
	for _, name := range gorilla.Subprotocols(r) {
		if inner, ok := strings.CutPrefix(name, tunnelPrefix); ok && strings.HasSuffix(inner, ".k8s.io") {
			protocols = append(protocols, inner)
		}
	}
	return protocols
}

// Tunnel copies bytes between a client's WebSocket and a SPDY connection to the runtime. If it fails, it has written nothing.
func Tunnel(w http.ResponseWriter, r *http.Request, runtime Runtime) error {
	backend, protocol, err := runtime.dial(r.Context(), tunnelled(r)...)
	if err != nil {
		return err
	}
	buffer := make([]byte, bufferSize)
	serve(w, r, tunnelPrefix+protocol, backend,
		func(message io.Reader) { _, _ = io.CopyBuffer(backend, message, buffer) },
		func(client *conn) { client.copy(backend) })
	return nil
}
