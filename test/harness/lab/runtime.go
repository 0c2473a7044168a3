package lab

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/sandbox"
)

// A Runtime is the container runtime of a cluster's nodes.
type Runtime string

// The runtimes.
const (
	Containerd    Runtime = "containerd"
	OldContainerd Runtime = "containerd-1.7"
	CRIO          Runtime = "cri-o"
)

// RuntimeSocket is a link to the socket of a node's runtime. From the host, dial Node.Path(RuntimeSocket).
const RuntimeSocket = "/run/runtime.sock"

var (
	//go:embed files/containerd.toml
	containerdConfig string
	//go:embed files/containerd-1.7.toml
	oldContainerdConfig string
	//go:embed files/containerd-handlers.toml
	containerdHandlers string // continues the last table of either configuration
	//go:embed files/crio.toml
	crioConfig string
	//go:embed files/crio-handlers.toml
	crioHandlers string
	//go:embed files/oci-runtime.sh
	ociRuntimeScript string
	//go:embed files/runsc.sh
	runscScript string
)

func chooseRuntime(asked Runtime) (Runtime, error) {
	switch r := cmp.Or(asked, Runtime(os.Getenv("RUNTIME")), Containerd); r {
	case Containerd, OldContainerd, CRIO:
		return r, nil
	default:
		return "", fmt.Errorf("RUNTIME %q: want %s, %s or %s", r, Containerd, OldContainerd, CRIO)
	}
}

// Name returns the runtime's own name, with which container IDs begin.
func (r Runtime) Name() string {
	if r == CRIO {
		return "cri-o"
	}
	return "containerd"
}

// Daemon returns the name of the runtime's program, by which a node knows its process and its log.
func (r Runtime) Daemon() string { return strings.ReplaceAll(r.Name(), "-", "") }

// socket is the runtime's usual one: stock recognizes CRI-O by it.
func (r Runtime) socket() string { return fmt.Sprintf("/run/%[1]s/%[1]s.sock", r.Daemon()) }

// store returns the folder of the runtime's images and layers.
func (r Runtime) store() string {
	if r == CRIO {
		return "/var/lib/containers"
	}
	return "/var/lib/containerd"
}

// install makes sure of what the runtime needs beyond the programs of every lab.
func (r Runtime) install(ctx context.Context, cache programs.Cache, handlers bool) error {
	if handlers {
		if err := cache.InstallCrun(ctx); err != nil {
			return err
		}
	}
	switch r {
	case CRIO:
		if err := cache.InstallCRIO(ctx); err != nil || !handlers {
			return err
		}
		return cache.InstallRunsc(ctx)
	case OldContainerd:
		return cache.InstallOldContainerd(ctx)
	default:
		return nil
	}
}

// runtimePath lists the folders that come before the cache's usual ones on a node's PATH.
func (c *Cluster) runtimePath() []string {
	switch c.Runtime {
	case CRIO:
		return []string{c.Cache.CRIODir()}
	case OldContainerd:
		return []string{c.Cache.OldContainerdDir()}
	default:
		return nil
	}
}

// runtimeFiles returns the runtime's files on a node, by path. With them, every registry name leads to the lab's own
// registry, but for the one that upstream's specs run on the node itself.
func (c *Cluster) runtimeFiles() map[string]string {
	if c.Runtime == CRIO {
		return c.crioFiles()
	}
	config, hosts := containerdConfig, "server = %q\n"
	if c.Runtime == OldContainerd {
		config, hosts = oldContainerdConfig, hosts+"[host]\n" // it ignores a file without that table
	}
	if c.handlers {
		config += strings.Replace(containerdHandlers, "CRUN", c.Cache.Crun(), 1)
	}
	return map[string]string{
		"/etc/containerd/config.toml":                       config,
		"/etc/containerd/certs.d/_default/hosts.toml":       fmt.Sprintf(hosts, registryURL()),
		"/etc/containerd/certs.d/localhost:5000/hosts.toml": fmt.Sprintf(hosts, "http://localhost:5000"),
	}
}

func (c *Cluster) crioFiles() map[string]string {
	registries := "unqualified-search-registries = [\"docker.io\"]\n"
	for _, domain := range []string{"io", "com", "lab"} {
		registries += fmt.Sprintf("[[registry]]\nprefix = \"*.%s\"\ninsecure = true\n", domain)
	}
	registries += "[[registry]]\nlocation = \"localhost:5000\"\ninsecure = true\n"
	wrap := func(program string) string { return strings.ReplaceAll(ociRuntimeScript, "PROGRAM", program) }
	files := map[string]string{
		"/etc/crio/crio.conf":             crioConfig,
		"/etc/crio/policy.json":           `{"default": [{"type": "insecureAcceptAnything"}]}`,
		"/etc/containers/registries.conf": registries,
		"/opt/oci/runc":                   wrap(c.Cache.Find("runc")),
	}
	if c.handlers {
		files["/etc/crio/crio.conf.d/10-handlers.conf"] = crioHandlers
		files["/opt/oci/crun"], files["/opt/oci/runsc"] = wrap(c.Cache.Crun()), wrap("/opt/oci/runsc-alone")
		files["/opt/oci/runsc-alone"] = strings.ReplaceAll(runscScript, "PROGRAM", c.Cache.Runsc())
	}
	return files
}

func registryURL() string { return fmt.Sprintf("http://%s:%d", sandbox.HubIP, sandbox.RegistryPort) }

// StartRuntime starts the node's runtime, after StopRuntime, and waits until it listens.
func (n *Node) StartRuntime(ctx context.Context) error {
	r := n.cluster.Runtime
	command := []string{r.Daemon()}
	if r == CRIO {
		// CRI-O sends no credentials to a mirror, so it reaches the lab's registry as a proxy.
		command = append([]string{"env", "HTTP_PROXY=" + registryURL(), "HTTPS_PROXY=" + registryURL()}, command...)
	}
	if err := n.StartDaemon(ctx, r.Daemon(), command...); err != nil {
		return err
	}
	return n.await(ctx, r.Daemon(), []string{r.Daemon()}, func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "unix", n.Path(RuntimeSocket))
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// StopRuntime stops the node's runtime. Containers keep running.
func (n *Node) StopRuntime(ctx context.Context) error {
	return n.StopDaemon(ctx, n.cluster.Runtime.Daemon(), syscall.SIGTERM)
}

// RestartRuntime stops and starts the node's runtime.
func (n *Node) RestartRuntime(ctx context.Context) error {
	if err := n.StopRuntime(ctx); err != nil {
		return err
	}
	return n.StartRuntime(ctx)
}
