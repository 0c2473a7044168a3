package probes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

func checkTCP(ctx context.Context, t Target, action *v1.TCPSocketAction) checkResult {
	addr, err := address(t, action.Host, action.Port)
	if err != nil {
		return checkResult{errored, err.Error()}
	}
	conn, err := dial(ctx, addr)
	if err != nil {
		return checkResult{failed, err.Error()}
	}
	_ = conn.Close() // The connection was the whole test.
	return checkResult{outcome: succeeded}
}

// dial connects for one attempt. The connection ends with ctx at the latest,
// whatever the server or the protocol's client does.
func dial(ctx context.Context, addr string) (net.Conn, error) {
	dialer := net.Dialer{KeepAlive: -1}
	conn, err := dialer.DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := noLingerConn{conn.(*net.TCPConn)}
	context.AfterFunc(ctx, func() { _ = c.Close() })
	return c, nil
}

// A noLingerConn leaves no socket in TIME_WAIT, unless both sides close in the same instant.
type noLingerConn struct{ *net.TCPConn }

// Close resets the connection only if the server has closed already: one that
// is still reading would log the reset. That one gets a FIN, and a negative
// TCP_LINGER2 makes the kernel drop the socket once the FIN is acknowledged.
func (c noLingerConn) Close() error {
	// An option that cannot be set costs a socket for a minute, and is no reason to fail.
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_LINGER2, -1)
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.State == unix.BPF_TCP_CLOSE_WAIT {
				_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
			}
		})
	}
	return c.TCPConn.Close()
}

// address returns where a handler connects: to host if it names one, or else to the pod.
func address(t Target, host string, port intstr.IntOrString) (string, error) {
	host = cmp.Or(host, t.PodIP)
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
