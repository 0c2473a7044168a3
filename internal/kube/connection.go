package kube

import (
	"cmp"
	"context"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"keelson/internal/reload"
	"keelson/internal/version"
)

const (
	// idleTimeout is how long sent data may stay unacknowledged before the kernel closes the connection, and how long a
	// connection may be idle before it is probed.
	idleTimeout = 15 * time.Second
	// pingTimeout detects a peer that answers only at the TCP level, such as a stuck load balancer. Either way a dead
	// connection is closed within 25 s, well inside the node controller's grace period of 50 s.
	pingTimeout = 10 * time.Second
)

// Connect returns a client configuration for the API server at host. read is called again whenever one of the files
// that it has read changes, and requests fail until it has succeeded once. After a change, requests in flight finish on
// the old connection. Watches there are ended, so that their callers resume them on the new one.
func Connect(host string, read func(*reload.Files) (*rest.Config, error)) *rest.Config {
	t := &reloadingTransport{host: host}
	t.sessions.Retire = (*session).retire
	t.sessions.Load = func(files *reload.Files) (*session, error) {
		config, err := read(files)
		if err != nil {
			return nil, err
		}
		return newSession(config)
	}
	return &rest.Config{Host: host, UserAgent: "keelson/" + version.Keelson, Transport: t}
}

// A reloadingTransport sends each request through the session for the current credentials.
type reloadingTransport struct {
	// host is the address that clients were built with.
	host     string
	sessions reload.Value[*session]
}

// RoundTrip sends a request with the current credentials.
func (t *reloadingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	s, err := t.sessions.Get()
	if err == nil && s.host != t.host {
		request, err = rewriteHost(request, t.host, s.host)
	}
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close() // as a RoundTripper must
		}
		return nil, err
	}
	if request.URL.Query().Get("watch") == "true" {
		return s.watch(request)
	}
	if request.Context().Value(newConnectionKey{}) != nil {
		return s.unpooled.RoundTrip(request)
	}
	return s.authenticated.RoundTrip(request)
}

// rewriteHost redirects a request to the server that a replaced kubeconfig names.
func rewriteHost(request *http.Request, from, to string) (*http.Request, error) {
	path, ok := strings.CutPrefix(request.URL.String(), strings.TrimSuffix(from, "/")+"/")
	if !ok {
		return request, nil
	}
	address, err := url.Parse(strings.TrimSuffix(to, "/") + "/" + path)
	if err != nil {
		return request, err
	}
	moved := request.Clone(request.Context())
	moved.URL, moved.Host = address, ""
	return moved, nil
}

// A session is the pool of connections that use one set of credentials.
type session struct {
	host          string
	pool          *http.Transport
	authenticated http.RoundTripper
	// unpooled opens a connection for each request.
	unpooled http.RoundTripper
	// inUse is cancelled when the credentials are replaced.
	inUse      context.Context
	endWatches context.CancelFunc
}

func newSession(config *rest.Config) (*session, error) {
	config = rest.CopyConfig(config)
	config.Dial = dial
	settings, err := config.TransportConfig()
	if err != nil {
		return nil, err
	}
	tlsConfig, err := transport.TLSConfigFor(settings)
	if err != nil {
		return nil, err
	}
	s := &session{host: config.Host, pool: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: settings.DialHolder.Dial,
		TLSClientConfig: tlsConfig, TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 25, IdleConnTimeout: 90 * time.Second, DisableCompression: config.DisableCompression,
		ForceAttemptHTTP2: os.Getenv("DISABLE_HTTP2") == "",
		HTTP2:             &http.HTTP2Config{SendPingTimeout: idleTimeout, PingTimeout: pingTimeout},
	}}
	if config.Proxy != nil {
		s.pool.Proxy = config.Proxy
	}
	unpooled := s.pool.Clone()
	unpooled.DisableKeepAlives = true
	if s.unpooled, err = transport.HTTPWrappersForConfig(settings, unpooled); err != nil {
		return nil, err
	}
	if s.authenticated, err = transport.HTTPWrappersForConfig(settings, s.pool); err != nil {
		return nil, err
	}
	s.inUse, s.endWatches = context.WithCancel(context.Background())
	return s, nil
}

// retire ends the watches and closes the idle connections. Busy ones close later, at their idle timeout.
func (s *session) retire() {
	s.endWatches()
	s.pool.CloseIdleConnections()
}

func (s *session) watch(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(request.Context())
	response, err := s.authenticated.RoundTrip(request.WithContext(ctx))
	if err != nil {
		cancel()
		return nil, err
	}
	body := &watchBody{ReadCloser: response.Body, session: s, cancel: cancel, stopCancel: func() bool { return false }}
	// The body of an error response is never cut short.
	if response.StatusCode == http.StatusOK {
		body.stopCancel = context.AfterFunc(s.inUse, cancel)
	}
	response.Body = body
	return response, nil
}

// A watchBody returns io.EOF once its session is retired, so that the reflector resumes the watch without a relist.
type watchBody struct {
	io.ReadCloser
	session    *session
	cancel     context.CancelFunc
	stopCancel func() bool
}

func (b *watchBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && b.session.inUse.Err() != nil {
		err = io.EOF
	}
	return n, err
}

func (b *watchBody) Close() error {
	defer b.cancel()
	b.stopCancel()
	return b.ReadCloser.Close()
}

// dial opens a connection that fails once its peer stops answering, whether it
// is idle or has data in flight.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{
		Timeout:         10 * time.Second,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: idleTimeout, Interval: idleTimeout / 3, Count: 3},
		Control: func(_, _ string, raw syscall.RawConn) error {
			var optionErr error
			err := raw.Control(func(fd uintptr) {
				optionErr = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(idleTimeout.Milliseconds()))
			})
			return cmp.Or(err, optionErr)
		},
	}
	return dialer.DialContext(ctx, network, address)
}
