package probes

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func checkTCP(ctx context.Context, t Target, action *v1.TCPSocketAction, timeout time.Duration) (finding, error) {
	addr, err := address(t, action.Host, action.Port)
	if err != nil {
		return finding{}, err
	}
	dialer := net.Dialer{Timeout: timeout, KeepAlive: -1, Control: skipTimeWait}
	conn, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return finding{failed, err.Error()}, nil
	}
	_ = conn.Close() // The connection was the whole test.
	return finding{verdict: succeeded}, nil
}

// skipTimeWait makes the kernel drop a closed socket as soon as its FIN is
// acknowledged. The server still reads an orderly end of file, where a zero
// SO_LINGER would fill its log with resets.
func skipTimeWait(_, _ string, raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		// Failing to set the option costs a socket for a minute, which must not fail a probe.
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_LINGER2, -1)
	})
}

// dialExchange connects for one request and its reply. The connection ends
// with ctx at the latest, whatever the server or the protocol's client does.
func dialExchange(ctx context.Context, addr string) (net.Conn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	conn, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := exchange{conn.(*net.TCPConn)}
	context.AfterFunc(ctx, func() { _ = c.Close() })
	return c, nil
}

// An exchange is a connection whose server has said all that matters by the time it is closed.
type exchange struct{ *net.TCPConn }

// Close sends a FIN, so that the server reads an end of file, and then a
// reset, so that neither side waits in TIME_WAIT, whichever closed first.
func (c exchange) Close() error {
	_ = c.CloseWrite()
	_ = c.SetLinger(0)
	return c.TCPConn.Close()
}

// address returns where a handler connects: to host if it names one, or else to the pod.
func address(t Target, host string, port intstr.IntOrString) (string, error) {
	if host == "" {
		host = t.PodIP
	}
	if host == "" {
		// An empty host would reach the node itself.
		return "", errors.New("the pod has no IP address")
	}
	number := port.IntValue()
	if port.Type == intstr.String {
		i := slices.IndexFunc(t.Container.Ports, func(p v1.ContainerPort) bool { return p.Name == port.StrVal })
		if i >= 0 {
			number = int(t.Container.Ports[i].ContainerPort)
		} else if number == 0 {
			return "", fmt.Errorf("container %q has no port named %q", t.Container.Name, port.StrVal)
		}
	}
	if number < 1 || number > 65535 {
		return "", fmt.Errorf("invalid port number: %d", number)
	}
	return net.JoinHostPort(host, strconv.Itoa(number)), nil
}
