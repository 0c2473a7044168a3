package websocket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strings"

	"k8s.io/streaming/pkg/httpstream"
)

const spdyUpgrade = "SPDY/3.1"

// ErrNoSPDY means that the runtime answered, and did not switch to SPDY. Nothing has been written to the client.
var ErrNoSPDY = errors.New("the runtime's streaming server refused SPDY")

// A Runtime is one session at the runtime's streaming server.
type Runtime struct {
	Transport http.RoundTripper
	URL       string
}

// An upgradedConn reads through the response's body, which holds any bytes that arrived with the headers.
type upgradedConn struct {
	net.Conn
	body io.Reader
}

func (c upgradedConn) Read(p []byte) (int, error) { return c.body.Read(p) }

// dial upgrades a connection to SPDY, and returns it with the protocol that the runtime chose among those offered.
func (r Runtime) dial(ctx context.Context, offered ...string) (_ net.Conn, protocol string, _ error) {
	var raw net.Conn
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { raw = info.Conn }})
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.URL, nil)
	if err != nil {
		return nil, "", err
	}
	request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {spdyUpgrade}, httpstream.HeaderProtocolVersion: offered}
	reply, err := r.Transport.RoundTrip(request)
	if err != nil {
		return nil, "", err
	}
	if reply.StatusCode != http.StatusSwitchingProtocols || !strings.EqualFold(reply.Header.Get("Upgrade"), spdyUpgrade) {
		_ = reply.Body.Close()
		return nil, "", fmt.Errorf("%w: %s", ErrNoSPDY, reply.Status)
	}
	return upgradedConn{raw, reply.Body}, reply.Header.Get(httpstream.HeaderProtocolVersion), nil
}
