package kube

import (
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
	// deadAfter is how long sent data may go unacknowledged before the kernel
	// closes the connection, and how long a silence may last before a ping.
	deadAfter = 15 * time.Second
	// pingPatience finds a peer that answers only at the TCP level, such as a stuck
	// load balancer. Either way a dead connection is gone within 25 s, well inside
	// the node controller's grace period of 50 s.
	pingPatience = 10 * time.Second
)

// Connect returns the settings for clients of the API server at host. Each request
// goes out with what read makes of its files at that moment, and fails if read
// has never succeeded. When the files change, requests in flight finish on the
// old connection, and watches end there so that their owners resume them on the new.
func Connect(host string, read func(*reload.Files) (*rest.Config, error)) *rest.Config {
	c := &connection{host: host}
	c.links.Retire = (*link).retire
	c.links.Load = func(files *reload.Files) (*link, error) {
		config, err := read(files)
		if err != nil {
			return nil, err
		}
		return newLink(config)
	}
	return &rest.Config{Host: host, UserAgent: "keelson/" + version.String(), Transport: c}
}

type connection struct {
	// host is the address that clients were built with.
	host  string
	links reload.Value[*link]
}

// RoundTrip sends a request with the current credentials.
func (c *connection) RoundTrip(request *http.Request) (*http.Response, error) {
	l, err := c.links.Get()
	if err == nil && l.host != c.host {
		request, err = readdress(request, c.host, l.host)
	}
	if err != nil {
		if request.Body != nil {
			_ = request.Body.Close() // as a RoundTripper must
		}
		return nil, err
	}
	if request.URL.Query().Get("watch") == "true" {
		return l.watch(request)
	}
	return l.authenticated.RoundTrip(request)
}

// readdress sends a request to the server that a replaced kubeconfig names.
func readdress(request *http.Request, from, to string) (*http.Request, error) {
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

// A link is the connections that share one set of credentials.
type link struct {
	host          string
	pool          *http.Transport
	authenticated http.RoundTripper
	// inUse ends when the link is retired.
	inUse      context.Context
	endWatches context.CancelFunc
}

func newLink(config *rest.Config) (*link, error) {
	config = rest.CopyConfig(config)
	config.Dial = dial
	settings, err := config.TransportConfig()
	if err != nil {
		return nil, err
	}
	secure, err := transport.TLSConfigFor(settings)
	if err != nil {
		return nil, err
	}
	l := &link{host: config.Host, pool: &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: settings.DialHolder.Dial,
		TLSClientConfig: secure, TLSHandshakeTimeout: 10 * time.Second,
		MaxIdleConnsPerHost: 25, IdleConnTimeout: 90 * time.Second, DisableCompression: config.DisableCompression,
		ForceAttemptHTTP2: os.Getenv("DISABLE_HTTP2") == "",
		HTTP2:             &http.HTTP2Config{SendPingTimeout: deadAfter, PingTimeout: pingPatience},
	}}
	if config.Proxy != nil {
		l.pool.Proxy = config.Proxy
	}
	if l.authenticated, err = transport.HTTPWrappersForConfig(settings, l.pool); err != nil {
		return nil, err
	}
	l.inUse, l.endWatches = context.WithCancel(context.Background())
	return l, nil
}

// retire leaves a busy connection to close when it has been idle for a while.
func (l *link) retire() {
	l.endWatches()
	l.pool.CloseIdleConnections()
}

func (l *link) watch(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(request.Context())
	response, err := l.authenticated.RoundTrip(request.WithContext(ctx))
	if err != nil {
		cancel()
		return nil, err
	}
	body := &watchBody{ReadCloser: response.Body, link: l, cancel: cancel, unhook: func() bool { return false }}
	// A refusal is read to its end.
	if response.StatusCode == http.StatusOK {
		body.unhook = context.AfterFunc(l.inUse, cancel)
	}
	response.Body = body
	return response, nil
}

// A watchBody ends as if the server had ended it, so that the watch is resumed without a new list.
type watchBody struct {
	io.ReadCloser
	link   *link
	cancel context.CancelFunc
	unhook func() bool
}

func (b *watchBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil && b.link.inUse.Err() != nil {
		err = io.EOF
	}
	return n, err
}

func (b *watchBody) Close() error {
	defer b.cancel()
	b.unhook()
	return b.ReadCloser.Close()
}

// dial opens a connection that fails once its peer stops answering, whether it
// is idle or has data in flight.
func dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{
		Timeout:         10 * time.Second,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: deadAfter, Interval: deadAfter / 3, Count: 3},
		Control: func(_, _ string, raw syscall.RawConn) error {
			var refused error
			if err := raw.Control(func(fd uintptr) {
				refused = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(deadAfter.Milliseconds()))
			}); err != nil {
				return err
			}
			return refused
		},
	}
	return dialer.DialContext(ctx, network, address)
}
