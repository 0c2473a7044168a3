package lab

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"keelson/test/harness/lab/sandbox"
)

// WriteNodeFiles prepares the /etc and /var/lib of a node that the lab does not run itself, such as a
// virtual machine, and returns the folder that holds the two. Only the agent's Config and ProxyConfig are used.
func (c *Cluster) WriteNodeFiles(number int, a Agent) (string, error) {
	if number <= len(c.Nodes) || number > sandbox.MaxNodes {
		return "", fmt.Errorf("node %d: the numbers from %d to %d are free", number, len(c.Nodes)+1, sandbox.MaxNodes)
	}
	if c.Runtime != Containerd || c.handlers {
		return "", fmt.Errorf("node %d: a node outside the lab runs only %s with runc", number, Containerd)
	}
	name := fmt.Sprint("node", number)
	n := Node{Host: Host{Name: name, cluster: c, home: filepath.Join(c.Dir, name)}, PodCIDR: sandbox.PodCIDR(number)}
	kubelet, kubeletErr := override(kubeletConfig, a.Config)
	proxy, proxyErr := override(proxyConfig, a.ProxyConfig)
	if err := errors.Join(kubeletErr, proxyErr, n.writeFiles()); err != nil {
		return "", fmt.Errorf("prepare the files of %s: %w", name, err)
	}
	return n.home, errors.Join(
		os.WriteFile(n.home+KubeletConfigFile, []byte(kubelet), 0o644), os.WriteFile(n.home+ProxyConfigFile, []byte(proxy), 0o644))
}
