// Package lab runs real Kubernetes clusters on one machine, in namespaces with no route to the outside.
//
// A cluster's control plane and registry share one network namespace, the hub. Each node has its own
// network, PID, mount, UTS, IPC and cgroup namespaces and its own container runtime, and runs Keelson, stock
// kubelet and kube-proxy, or no agent. The caller stays on the host, and reaches in through this package.
package lab

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/repo"
)

// DefaultName is the instance that "make run" starts.
const DefaultName = "keelson"

// Options describe a cluster.
type Options struct {
	Name     string    // of the instance; the default is DefaultName
	Nodes    []Agent   // what each node runs; the zero Agent is the runtime alone
	DNS      bool      // deploy CoreDNS and wait for it
	Bridge   bool      // use Keelson's built-in pod network, and so its network policies; each agent must be Keelson
	Audit    bool      // record the agents' requests to the API server, for Cluster.Requests
	Version  string    // of Kubernetes; the default is $KUBERNETES_VERSION, or else programs.DefaultVersion
	Runtime  Runtime   // the default is $RUNTIME, or else Containerd
	Handlers bool      // give the runtime the handler crun, and CRI-O also runsc, for RuntimeClasses
	Gates    string    // feature gates of the control plane alone, as in "EnvFiles=true,HostnameOverride=true"
	Progress io.Writer // the default is standard error
	KeepLogs string    // a folder to which Down, or a failed Up, copies every log

	NoControlPlane bool // for nodes with no agent, on which a test brings its own
}

// A Cluster is a running instance of the lab.
type Cluster struct {
	Name    string
	Dir     string // the state folder, which holds the control plane's logs
	Cache   programs.Cache
	Runtime Runtime
	Hub     *Host
	Nodes   []*Node               // node1 is Nodes[0]
	Config  *rest.Config          // an administrator's, with a dialer that enters the hub
	Client  *kubernetes.Clientset // from Config

	// controlPlane is Cache, until UpgradeControlPlane.
	controlPlane programs.Cache
	checkout     string
	gates        string
	handlers     bool
	bridge       bool
	keepLogs     string
	guard        *os.File // a pipe to "labinit guard", which destroys the instance if it closes with nothing written
}

// record is what Attach needs to know of an instance.
type record struct {
	Cache    programs.Cache
	Checkout string
	Nodes    int
	Gates    string
	Runtime  Runtime
	Handlers bool
	Bridge   bool
}

// Setup installs and builds what a cluster needs, and with suite what upstream's e2e suite needs too.
// It is quick when all is there.
func Setup(ctx context.Context, o Options, suite bool) (programs.Cache, error) {
	version := cmp.Or(o.Version, os.Getenv("KUBERNETES_VERSION"), programs.DefaultVersion)
	cache, err := programs.Open(version, cmp.Or[io.Writer](o.Progress, os.Stderr))
	checkout, notInside := repo.Root()
	runtime, unknown := chooseRuntime(o.Runtime)
	if err := cmp.Or(unknown, sandbox.Check(), err, notInside); err != nil {
		return cache, err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		_, err := cache.BuildLabinit(ctx, checkout)
		return err
	})
	group.Go(func() error {
		if err := cache.Install(ctx); err != nil {
			return err
		}
		if err := runtime.install(ctx, cache, o.Handlers); err != nil {
			return err
		}
		if suite {
			if err := cache.InstallSuite(ctx); err != nil {
				return err
			}
		}
		return images.Build(ctx, cache, suite)
	})
	return cache, group.Wait()
}

// Up starts a cluster, and waits until each node that has an agent is Ready. The cluster is destroyed
// when the calling process ends, however it ends, unless Detach is called.
func Up(ctx context.Context, o Options) (_ *Cluster, err error) {
	name := cmp.Or(o.Name, DefaultName)
	dir, err := sandbox.Dir(name)
	if err != nil {
		return nil, err
	}
	if len(o.Nodes) > sandbox.MaxNodes {
		return nil, fmt.Errorf("a lab has at most %d nodes", sandbox.MaxNodes)
	}
	hasAgent := slices.ContainsFunc(o.Nodes, func(a Agent) bool { return a.Kind != None })
	if o.DNS && !hasAgent {
		return nil, errors.New("CoreDNS needs a node with an agent")
	}
	if o.NoControlPlane && hasAgent {
		return nil, errors.New("an agent needs a control plane")
	}
	if o.Bridge && slices.ContainsFunc(o.Nodes, func(a Agent) bool { return a.Kind != Keelson }) {
		return nil, errors.New("the built-in network needs Keelson on every node")
	}
	r := record{Nodes: len(o.Nodes), Gates: o.Gates, Handlers: o.Handlers, Bridge: o.Bridge}
	if r.Runtime, err = chooseRuntime(o.Runtime); err != nil {
		return nil, err
	}
	if r.Cache, err = Setup(ctx, o, false); err != nil {
		return nil, err
	}
	if r.Checkout, err = repo.Root(); err != nil {
		return nil, err
	}
	if err := sandbox.Claim(dir); errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("lab %q exists already: remove it with \"bin/lab -name %s down\"", name, name)
	} else if err != nil {
		return nil, err
	}
	c := newCluster(name, dir, r)
	c.keepLogs = o.KeepLogs
	defer func() {
		if err != nil {
			err = errors.Join(err, c.Down())
		}
	}()
	start := time.Now()
	c.report("starting the hub and %d nodes on %s", len(o.Nodes), c.Runtime)
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	for _, step := range []func() error{
		c.startGuard,
		func() error { return os.WriteFile(filepath.Join(dir, "lab.json"), text, 0o644) },
		c.writePKI,
		func() error { return c.writeAuditPolicy(o.Audit) },
		c.connect,
		func() error { return c.startHub(ctx) },
		func() error { return c.boot(ctx, o.Nodes, !o.NoControlPlane) },
	} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	if o.DNS {
		c.report("deploying CoreDNS")
		if err := c.DeployDNS(ctx); err != nil {
			return nil, err
		}
	}
	c.report("ready after %s", time.Since(start).Round(100*time.Millisecond))
	return c, nil
}

// boot starts the control plane and the nodes side by side.
func (c *Cluster) boot(ctx context.Context, agents []Agent, controlPlane bool) error {
	group, ctx := errgroup.WithContext(ctx)
	serving := make(chan struct{})
	if controlPlane {
		group.Go(func() error { return c.startControlPlane(ctx, serving) })
	}
	for i, node := range c.Nodes {
		group.Go(func() error {
			if err := node.boot(ctx); err != nil || agents[i].Kind == None {
				return err
			}
			select { // an agent that starts earlier only backs off
			case <-serving:
			case <-ctx.Done():
				return ctx.Err()
			}
			if err := node.Start(ctx, agents[i]); err != nil {
				return err
			}
			return node.WaitReady(ctx)
		})
	}
	return group.Wait()
}

// Attach returns a cluster that is already running. It outlives the caller.
func Attach(name string) (*Cluster, error) {
	dir, err := sandbox.Dir(name)
	if err := cmp.Or(err, sandbox.Check()); err != nil {
		return nil, err
	}
	var r record
	text, err := os.ReadFile(filepath.Join(dir, "lab.json"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("lab %q is not running", name)
	}
	if err := cmp.Or(err, json.Unmarshal(text, &r)); err != nil {
		return nil, fmt.Errorf("read lab %q: %w", name, err)
	}
	r.Cache.Progress = os.Stderr
	c := newCluster(name, dir, r)
	return c, c.connect()
}

func newCluster(name, dir string, r record) *Cluster {
	c := &Cluster{Name: name, Dir: dir, Cache: r.Cache, controlPlane: r.Cache, checkout: r.Checkout, gates: r.Gates}
	c.Runtime, c.handlers, c.bridge = cmp.Or(r.Runtime, Containerd), r.Handlers, r.Bridge
	c.Hub = &Host{Name: "hub", IP: sandbox.HubIP, cluster: c, home: filepath.Join(dir, "hub")}
	for number := 1; number <= r.Nodes; number++ {
		name := fmt.Sprint("node", number)
		host := Host{Name: name, IP: sandbox.NodeIP(number), cluster: c, home: filepath.Join(dir, name)}
		c.Nodes = append(c.Nodes, &Node{Host: host, PodCIDR: sandbox.PodCIDR(number)})
	}
	return c
}

func (c *Cluster) startGuard() error {
	readEnd, writeEnd, err := os.Pipe()
	if err != nil {
		return err
	}
	defer func() { _ = readEnd.Close() }()
	guard := exec.Command(c.labinit(), "guard", c.Dir)
	guard.Stdin, guard.Dir, guard.SysProcAttr = readEnd, "/", &syscall.SysProcAttr{Setsid: true}
	c.guard = writeEnd
	if err := guard.Start(); err != nil {
		return err
	}
	go func() { _ = guard.Wait() }()
	return nil
}

// Detach lets the cluster outlive the calling process.
func (c *Cluster) Detach() {
	if c.guard != nil {
		_, _ = c.guard.WriteString("dismissed") // fails only if the guard has gone already
		_ = c.guard.Close()
		c.guard = nil
	}
}

// Down destroys the cluster, and leaves the host as it was.
func (c *Cluster) Down() (err error) {
	defer c.Detach()
	if c.keepLogs != "" {
		err = c.SaveLogs(c.keepLogs)
	}
	return errors.Join(err, sandbox.Destroy(c.Dir))
}

// Down destroys the named instance, in whatever state it is.
func Down(name string) error {
	dir, err := sandbox.Dir(name)
	if err := cmp.Or(err, sandbox.Check()); err != nil {
		return err
	}
	return sandbox.Destroy(dir)
}

func (c *Cluster) labinit() string { return c.Cache.Find("labinit") }

func (c *Cluster) report(format string, args ...any) {
	_, _ = fmt.Fprintf(c.Cache.Progress, "Lab %s: %s\n", c.Name, fmt.Sprintf(format, args...))
}
