package kube

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"keelson/internal/textfile"
	"keelson/internal/version"
)

const (
	maxKubeconfigSize = 1 << 20
	// deadAfter is how long sent data may go unacknowledged before the kernel
	// closes the connection. A lease renewal every 10 s finds a dead connection
	// within 25 s, well inside the controller's grace period of 50 s.
	deadAfter = 15 * time.Second
)

// LoadConfig reads a kubeconfig and the files that it names. It makes no request.
func LoadConfig(kubeconfigPath string) (*rest.Config, error) {
	data, err := textfile.Read(kubeconfigPath, maxKubeconfigSize)
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	config, err := parseConfig(data, kubeconfigPath)
	if err != nil {
		return nil, fmt.Errorf("kubeconfig %s: %w", kubeconfigPath, err)
	}
	config.UserAgent = "keelson/" + version.String()
	config.Dial = dial
	return config, nil
}

func parseConfig(data []byte, path string) (*rest.Config, error) {
	file, err := clientcmd.Load(data)
	if err != nil {
		return nil, err
	}
	// Relative paths in a kubeconfig start at its own folder.
	if path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	for _, cluster := range file.Clusters {
		cluster.LocationOfOrigin = path
	}
	for _, user := range file.AuthInfos {
		user.LocationOfOrigin = path
	}
	if err := clientcmd.ResolveLocalPaths(file); err != nil {
		return nil, err
	}
	current, ok := file.Contexts[file.CurrentContext]
	if !ok {
		return nil, fmt.Errorf("current-context: there is no context named %q", file.CurrentContext)
	}
	if _, ok := file.Clusters[current.Cluster]; !ok {
		return nil, fmt.Errorf("context %q: there is no cluster named %q", file.CurrentContext, current.Cluster)
	}
	if _, ok := file.AuthInfos[current.AuthInfo]; !ok && current.AuthInfo != "" {
		return nil, fmt.Errorf("context %q: there is no user named %q", file.CurrentContext, current.AuthInfo)
	}
	config, err := clientcmd.NewNonInteractiveClientConfig(*file, "", &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, err
	}
	if _, err := rest.TLSConfigFor(config); err != nil {
		return nil, fmt.Errorf("load its certificates: %w", err)
	}
	// client-go reads these two only when it connects, so that they can be replaced.
	if config.CertFile != "" && config.KeyFile != "" {
		if _, err := tls.LoadX509KeyPair(config.CertFile, config.KeyFile); err != nil {
			return nil, fmt.Errorf("load the client certificate %s and its key: %w", config.CertFile, err)
		}
	}
	return config, nil
}

// dial opens a connection that fails once its peer stops answering, whether it
// is idle or has data in flight. A peer that still answers at the TCP level,
// such as a stuck load balancer, is left to client-go's HTTP/2 pings.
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
