package main

import (
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/labtest"
)

// A rig is a lab without kubelets: the proxy and the client on one node, and the backends on another.
type rig struct {
	cluster  *lab.Cluster
	node     *lab.Node
	keelson  string
	limit    time.Duration
	services catalog
	backends *net.TCPListener
	orders   *gob.Encoder
	outcomes *gob.Decoder
}

func newRig(ctx context.Context, limit time.Duration) (*rig, error) {
	keelson, err := labtest.Program()
	if err != nil {
		return nil, err
	}
	r := &rig{keelson: keelson, limit: limit}
	if r.cluster, err = lab.Up(ctx, lab.Options{Name: fmt.Sprint("bench-services-", os.Getpid()), Nodes: make([]lab.Agent, 2)}); err != nil {
		return nil, err
	}
	r.node = r.cluster.Nodes[0]
	for _, prepare := range []func(context.Context) error{r.prepareAPI, r.startBackends, r.startClient} {
		if err := prepare(ctx); err != nil {
			return nil, errors.Join(err, r.close(false))
		}
	}
	return r, nil
}

func (r *rig) close(keepLogs bool) (err error) {
	if r.backends != nil {
		err = r.backends.Close()
	}
	if keepLogs {
		logs := filepath.Join(os.TempDir(), r.cluster.Name)
		err = errors.Join(err, r.cluster.SaveLogs(logs))
		fmt.Fprintln(os.Stderr, "The lab's logs are in", logs)
	}
	return errors.Join(err, r.cluster.Down())
}

// step runs do under the time limit.
func (r *rig) step(ctx context.Context, what string, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, r.limit)
	defer cancel()
	if err := do(ctx); err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

func (r *rig) prepareAPI(ctx context.Context) error {
	// Neither has work here, but both would spend the machine's time on watching every Service.
	for _, daemon := range []string{"kube-controller-manager", "kube-scheduler"} {
		if err := r.cluster.Hub.StopDaemon(ctx, daemon, syscall.SIGKILL); err != nil {
			return err
		}
	}
	config := rest.CopyConfig(r.cluster.Config)
	config.ContentType = runtime.ContentTypeProtobuf
	api, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	r.services = catalog{api: api, backendNode: r.cluster.Nodes[1].Name}
	// Without a Node that has an address, kube-proxy waits half a minute before it starts.
	_, err = api.CoreV1().Nodes().Create(ctx, &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: r.node.Name},
		Spec:       v1.NodeSpec{PodCIDR: r.node.PodCIDR},
		Status:     v1.NodeStatus{Addresses: []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: r.node.IP}}},
	}, metav1.CreateOptions{})
	return err
}

func (r *rig) startBackends(ctx context.Context) error {
	there := r.cluster.Nodes[1]
	if _, err := there.Run(ctx, "ip", "route", "add", "local", backendRange, "dev", "lo"); err != nil {
		return err
	}
	if err := there.InNetwork(func() (err error) {
		r.backends, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: backendPort})
		return err
	}); err != nil {
		return err
	}
	go answer(r.backends)
	_, err := r.node.Run(ctx, "ip", "route", "add", backendRange, "via", there.IP)
	return err
}

func (r *rig) startClient(ctx context.Context) error {
	// The black hole drops a call that finds no rules before conntrack records it. Such an entry
	// would swallow a later call from the same port.
	const script = `ip route add blackhole "$3"
		ip netns add pod
		ip link add pod0 up type veth peer name eth0 netns pod
		ip address add "$1/24" dev pod0
		ip -n pod link set eth0 up
		ip -n pod address add "$2/24" dev eth0
		ip -n pod route add default via "$1"`
	gateway := netip.MustParsePrefix(r.node.PodCIDR).Addr().Next()
	if _, err := r.node.Run(ctx, "sh", "-ec", script, "sh", gateway.String(), gateway.Next().String(), sandbox.ServiceCIDR); err != nil {
		return err
	}
	// A node does not see the temporary folder from which "go run" starts this program.
	const program = "/opt/bench-client"
	self, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	if err := os.WriteFile(r.node.Path(program), self, 0o755); err != nil {
		return err
	}
	client := r.node.Command(ctx, "nsenter", "--net=/run/netns/pod", program, clientCommand)
	client.Stderr = os.Stderr
	in, inErr := client.StdinPipe()
	out, outErr := client.StdoutPipe()
	if err := errors.Join(inErr, outErr, client.Start()); err != nil {
		return err
	}
	go func() { _ = client.Wait() }() // it ends with the lab
	r.orders, r.outcomes = gob.NewEncoder(in), gob.NewDecoder(out)
	// This proves the path, and leaves no neighbour to be looked up during a measurement.
	_, err = r.callAll(ctx, netip.AddrPortFrom(service{}.endpoints()[0], backendPort))
	return err
}

// try has the client call addresses until one fails.
func (r *rig) try(ctx context.Context, connectLimit time.Duration, addresses ...netip.AddrPort) (done outcome, err error) {
	if err := ctx.Err(); err != nil {
		return done, err
	}
	if err = r.orders.Encode(order{addresses, connectLimit}); err == nil {
		err = r.outcomes.Decode(&done)
	}
	if err != nil {
		return done, fmt.Errorf("talk to the client: %w", err)
	}
	return done, nil
}

// callAll is try for calls that must all succeed.
func (r *rig) callAll(ctx context.Context, addresses ...netip.AddrPort) ([]reply, error) {
	done, err := r.try(ctx, replyLimit, addresses...)
	if err == nil && done.Failure != "" {
		err = errors.New(done.Failure)
	}
	return done.Replies, err
}

const daemon = "proxy"

// reset ends the proxy, and empties the node's kernel of rules, hooks and flows.
func (r *rig) reset(ctx context.Context) error {
	if err := r.stopProxy(ctx); err != nil {
		return err
	}
	// iptables-restore is for the legacy variant, which nft does not see.
	const script = `nft flush ruleset; "$1" cleanup; iptables-restore; nft flush ruleset; conntrack -F`
	_, err := r.node.RunWithInput(ctx, "*nat\nCOMMIT\n*filter\nCOMMIT\n*mangle\nCOMMIT\n", "sh", "-ec", script, "sh", r.keelson)
	return err
}

// stopProxy kills the proxy's process group, so that no nft that it started writes rules later.
func (r *rig) stopProxy(ctx context.Context) error {
	if pid, running := r.node.PID(daemon); running {
		if err := syscall.Kill(-pid, syscall.SIGKILL); err != nil && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return r.node.StopDaemon(ctx, daemon, syscall.SIGKILL)
}

// startProxy returns as the proxy's program begins. All get the same configuration, but for the mode.
func (r *rig) startProxy(ctx context.Context, p proxy) error {
	const file = "/opt/proxy.yaml"
	config, err := r.node.ReadFile(ctx, lab.ProxyConfigFile)
	if err != nil {
		return err
	}
	if err := r.node.WriteFile(ctx, file, strings.Replace(config, "mode: iptables", "mode: "+p.mode(), 1), 0o644); err != nil {
		return err
	}
	command := []string{r.keelson, "proxy"}
	if p.isStock() {
		command = []string{"kube-proxy"}
	}
	return r.node.StartDaemon(ctx, daemon, append(command, "--config", file, "--hostname-override", r.node.Name)...)
}

func (r *rig) proxyPID() (int, error) {
	pid, running := r.node.PID(daemon)
	if !running {
		return 0, fmt.Errorf("the proxy has exited: see %s-%s.log", r.node.Name, daemon)
	}
	return pid, nil
}
