package lab

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"keelson/test/harness/lab/sandbox"
)

var (
	//go:embed files/cni.conflist
	cniConfig string
	//go:embed files/kubelet.yaml
	kubeletConfig string
	//go:embed files/kube-proxy.yaml
	proxyConfig string
)

// A Node is a machine of the cluster. It sees the host's files, but has its own /etc, /run, /tmp,
// /var/lib, /var/log, /mnt and /opt.
type Node struct {
	Host
	PodCIDR string
}

func (n *Node) boot(ctx context.Context) error {
	c := n.cluster
	if err := n.writeFiles(); err != nil {
		return err
	}
	const namespaces = syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWNS | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC
	if err := n.create(namespaces, "unshare", "--cgroup", c.labinit(), "node", n.home, c.Cache.Dir, c.checkout); err != nil {
		return err
	}
	pid, err := n.initPID()
	if err != nil {
		return err
	}
	if err := c.Hub.ip(ctx, fmt.Sprintf("link add %s up master br0 type veth peer name eth0 netns %d", n.Name, pid)); err != nil {
		return err
	}
	commands := []string{"link set lo up", "link set eth0 up", "addr add " + n.IP + "/24 dev eth0", "route add default via " + c.Hub.IP}
	for _, peer := range c.Nodes {
		if peer != n && !c.bridge {
			commands = append(commands, "route add "+peer.PodCIDR+" via "+peer.IP)
		}
	}
	if err := n.ip(ctx, commands...); err != nil {
		return err
	}
	// The link is relative, so that it also leads there from the host.
	if err := os.Symlink(strings.TrimPrefix(c.Runtime.socket(), "/run/"), n.Path(RuntimeSocket)); err != nil {
		return err
	}
	return n.StartRuntime(ctx)
}

// PowerOff ends all that runs on the node at once. Its mounts, its network and its /run go too; its disk stays.
func (n *Node) PowerOff(ctx context.Context) error {
	// The kernel would remove the link only some time after the namespace's last process.
	if err := n.cluster.Hub.ip(ctx, "link delete "+n.Name); err != nil {
		return err
	}
	if err := sandbox.Halt(n.home); err != nil {
		return err
	}
	return sandbox.DetachLoops(n.home)
}

// PowerOn boots the node after PowerOff, with its runtime and no agent. The kernel's boot ID stays the same.
func (n *Node) PowerOn(ctx context.Context) error { return n.boot(ctx) }

func (c *Cluster) kubeletConfig() string {
	return strings.Replace(kubeletConfig, Containerd.socket(), c.Runtime.socket(), 1)
}

// writeFiles fills the folders that become the node's /etc, /opt and /var/lib.
func (n *Node) writeFiles() error {
	ca, caErr := n.cluster.CA()
	kubelet, kubeletErr := n.cluster.Kubeconfig("system:node:"+n.Name, "system:nodes")
	proxy, proxyErr := n.cluster.Kubeconfig("system:kube-proxy")
	err := errors.Join(caErr, kubeletErr, proxyErr, os.MkdirAll(n.home+"/etc/kubernetes/manifests", 0o755))
	network := strings.ReplaceAll(cniConfig, "POD_CIDR", n.PodCIDR)
	if n.cluster.Runtime == CRIO {
		// CRI-O runs CHECK after each ADD, on which Debian 12's bandwidth plugin crashes.
		network = strings.Replace(network, ",\n"+`    {"type": "bandwidth", "capabilities": {"bandwidth": true}}`, "", 1)
	}
	files := n.cluster.runtimeFiles()
	maps.Copy(files, map[string]string{
		"/etc/hosts":                          "127.0.0.1 localhost " + n.Name + "\n::1 localhost\n",
		"/etc/resolv.conf":                    "nameserver 127.0.0.1\n",
		"/etc/cni/net.d/10-lab.conflist":      network,
		"/etc/kubernetes/pki/ca.crt":          string(ca),
		KubeletKubeconfig:                     string(kubelet),
		KubeletConfigFile:                     n.cluster.kubeletConfig(),
		"/var/lib/kube-proxy/kubeconfig.conf": string(proxy),
		ProxyConfigFile:                       proxyConfig,
	})
	if n.cluster.bridge {
		delete(files, "/etc/cni/net.d/10-lab.conflist")
		err = errors.Join(err, os.MkdirAll(n.home+"/etc/cni/net.d", 0o755))
	}
	for path, text := range files {
		mode := fs.FileMode(0o644)
		if text == string(kubelet) || text == string(proxy) {
			mode = 0o600
		} else if strings.HasPrefix(text, "#!") {
			mode = 0o755
		}
		err = errors.Join(err, os.MkdirAll(filepath.Dir(n.home+path), 0o755), os.WriteFile(n.home+path, []byte(text), mode))
	}
	return err
}

// Path returns a path by which the caller reaches one of the node's files. An absolute symbolic link
// on the way leads back to the host, so use it to look, and WriteFile or Run to change things.
func (n *Node) Path(path string) string {
	pid, _ := n.initPID() // there is no process 0, so nothing is found on a node that is down
	return filepath.Join(fmt.Sprintf("/proc/%d/root", pid), filepath.Clean("/"+path))
}

// ReadFile returns the text of a file on the node.
func (n *Node) ReadFile(ctx context.Context, path string) (string, error) {
	return n.Run(ctx, "cat", "--", path)
}

// WriteFile replaces a file on the node in one step, and makes its folder if need be.
func (n *Node) WriteFile(ctx context.Context, path, text string, mode fs.FileMode) error {
	const script = `mkdir -p "$1" && new=$(mktemp "$1/.XXXXXX") && cat >"$new" && chmod "$3" "$new" && mv -T "$new" "$2"`
	_, err := n.RunWithInput(ctx, text, "sh", "-c", script, "sh", filepath.Dir(path), path, fmt.Sprintf("%o", mode.Perm()))
	return err
}
