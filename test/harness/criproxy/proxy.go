// Package criproxy stands between a node's agent and its runtime. It forwards every gRPC call,
// records the CRI requests, and stages the faults that a test asks for.
//
// A CRI method is named by the type of its request:
//
//	proxy, err := criproxy.Start(nodeVarLib+"/criproxy.sock", "/proc/PID/root/run/containerd/containerd.sock")
//	// Start the agent with --container-runtime-endpoint=unix:///var/lib/criproxy.sock.
//	fault := criproxy.Hold(proxy, func(r *runtimeapi.PullImageRequest) bool { return r.Image.Image == slow })
//	<-fault.Reached()
//	// Delete the pod.
//	<-fault.Cancelled()
//	created := criproxy.Requests[*runtimeapi.CreateContainerRequest](proxy)
//
// Stock's cAdvisor still dials containerd's own socket. Calls that are not CRI pass through unread,
// so it may also be pointed here.
package criproxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"
)

// maxMessage is above the 16 MiB that agents and runtimes allow, so that theirs is the limit that counts.
const maxMessage = 32 << 20

// A Proxy serves one socket until it is closed. Its methods may be called at any time.
type Proxy struct {
	socket  string
	server  *grpc.Server
	runtime *grpc.ClientConn
	served  chan error

	// life is cancelled by Close, and events by DisableEvents.
	life, events       context.Context
	endLife, endEvents context.CancelFunc

	mu       sync.Mutex
	requests []proto.Message
	faults   []*Fault
}

// Start listens on socket and forwards to the socket runtime. Both are paths as this process sees them,
// of any length. The runtime may start later, or restart.
func Start(socket, runtime string) (*Proxy, error) {
	if err := os.Remove(socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := throughFolder(socket, func(short string) (*net.UnixListener, error) {
		return net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
	})
	if err != nil {
		return nil, fmt.Errorf("listen on %s: %w", socket, err)
	}
	listener.SetUnlinkOnClose(false) // the short path means nothing by then

	p := &Proxy{socket: socket, served: make(chan error, 1)}
	p.runtime, err = grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return throughFolder(runtime, func(short string) (net.Conn, error) {
				return new(net.Dialer).DialContext(ctx, "unix", short)
			})
		}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1, MaxDelay: 50 * time.Millisecond},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(verbatim{}), grpc.MaxCallRecvMsgSize(maxMessage)))
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	p.life, p.endLife = context.WithCancel(context.Background())
	p.events, p.endEvents = context.WithCancel(context.Background())
	p.server = grpc.NewServer(grpc.ForceServerCodec(verbatim{}), grpc.MaxRecvMsgSize(maxMessage),
		grpc.UnknownServiceHandler(func(_ any, caller grpc.ServerStream) error { return p.handle(caller) }))
	go func() { p.served <- p.server.Serve(listener) }()
	return p, nil
}

// Close ends every call and removes the socket. Call it once.
func (p *Proxy) Close() error {
	p.endLife()
	p.server.Stop()
	err := <-p.served
	if errors.Is(err, grpc.ErrServerStopped) {
		err = nil
	}
	return errors.Join(err, p.runtime.Close(), os.RemoveAll(p.socket))
}

// DisableEvents makes the runtime look like one without events: open streams of GetContainerEvents
// end with Unimplemented, and so do all later ones.
func (p *Proxy) DisableEvents() { p.endEvents() }

// Requests returns the requests of one method so far, oldest first, whether or not they succeeded.
// The caller may change them.
func Requests[R proto.Message](p *Proxy) []R {
	p.mu.Lock()
	defer p.mu.Unlock()
	var found []R
	for _, request := range p.requests {
		if typed, ok := request.(R); ok {
			found = append(found, proto.CloneOf(typed))
		}
	}
	return found
}

// throughFolder calls use with a path to socket that fits the 108 bytes of a socket address.
func throughFolder[T any](socket string, use func(short string) (T, error)) (T, error) {
	folder, err := os.Open(filepath.Dir(socket))
	if err != nil {
		var none T
		return none, err
	}
	defer func() { _ = folder.Close() }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", folder.Fd(), filepath.Base(socket)))
}
