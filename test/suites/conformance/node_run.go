package conformance

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/images"
	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/lab/sandbox"
)

// NodeSuite is the suite that comes from test/e2e_node. It runs on a node, and starts its own API server and the agent.
const NodeSuite = "node"

const (
	workFolder    = "/var/lib/e2e"
	baseFile      = workFolder + "/base.yaml"
	providersFile = workFolder + "/credential-providers.yaml"

	// startInterval spaces the nodes' starts, each of which pulls the images and starts an API server.
	startInterval = 6 * time.Second
)

var (
	//go:embed files/kubelet.yaml
	baseConfig string
	//go:embed files/credential-providers.yaml
	providersConfig string
)

const (
	// Upstream's own provider would ask a cloud for its credentials.
	provider = `#!/bin/sh
echo '{"kind": "CredentialProviderResponse", "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "cacheKeyType": "Image",
  "auth": {"gcr.io": {"username": "` + registry.User + `", "password": "` + registry.Password + `"}}}'
`
	// Specs reserve huge pages wherever the kernel offers them, and those would be the host's.
	// User namespaces need one /sys with nothing mounted over it.
	hideHugePages = `
mkdir /run/sys
mount -t sysfs sysfs /run/sys
for dir in /sys/kernel/mm/hugepages /sys/devices/system/node/node*/hugepages; do
	if [ -d "$dir" ]; then mount -t tmpfs -o ro tmpfs "$dir"; fi
done`
	// On cgroup v1 stock reports the page faults of the root cgroup alone, where a real machine ran its boot.
	runInRootCgroup = `
[ -d /sys/fs/cgroup/memory ] || exit 0
echo 0 >/sys/fs/cgroup/memory/cgroup.procs
for _ in $(seq 50); do /bin/true; done`
	// The image is pinned, since it could not be pulled again.
	nameByDigest = `
export CONTAINERD_NAMESPACE=k8s.io
ctr images pull --local --plain-http "$1"
ctr images tag --local "$1" "$2"
ctr images label "$2" io.cri-containerd.pinned=pinned`
)

// A nodeRun is the way of the node suite's specs through nodes.
type nodeRun struct {
	run
	digestName string // of the image that the suite asks for by digest
	starts     <-chan time.Time
	processors chan struct{} // of which each busy lane holds one
}

func (r run) onNodes(ctx context.Context, cache programs.Cache, specs []string) ([]result, error) {
	tracks, atOnce := planNodes(specs, r.Jobs), r.Jobs+2
	var disk syscall.Statfs_t
	if err := syscall.Statfs(filepath.Dir(sandbox.Root), &disk); err != nil {
		return nil, err
	}
	if err := checkRoom(tracks, atOnce, int64(disk.Bavail)*disk.Bsize); err != nil {
		return nil, err
	}
	digestName, err := images.BuildNodeSuite(ctx, cache)
	if err != nil {
		return nil, err
	}
	if r.Agent == lab.Stock {
		r.program = cache.Find("kubelet")
	}
	return r.all(ctx, tracks, atOnce, nodeRun{r, digestName, time.Tick(startInterval), make(chan struct{}, max(runtime.NumCPU()-1, 1))}.track)
}

// track runs a lane. A serial spec that fails may leave the agent stopped or its configuration changed, so the lane
// stops there and goes on on a new node.
func (r nodeRun) track(ctx context.Context, t track) (err error) {
	l := t[0][0]
	if kindOf(l.specs[0]).busy {
		r.processors <- struct{}{}
		defer func() { <-r.processors }()
	}
	for part, left := 1, l; len(left.specs) > 0; part++ {
		select {
		case <-r.starts:
		case <-ctx.Done():
			return err
		}
		err = errors.Join(err, r.onNewNode(ctx, left, fmt.Sprint(l.name, "-", part)))
		reports, _ := readReports(r.dir, l) // collect reports the error
		before := len(left.specs)
		if left.specs = unreached(l, reports); len(left.specs) == before {
			break
		}
	}
	return err
}

func (r nodeRun) onNewNode(ctx context.Context, l lane, name string) (err error) {
	logs := filepath.Join(r.dir, "logs", name)
	c, err := lab.Up(ctx, lab.Options{
		Name: fmt.Sprintf("e2e%d-%s", os.Getpid(), name), Nodes: []lab.Agent{{}}, NoControlPlane: true,
		Version: r.Version, Runtime: r.Runtime, Progress: io.Discard, KeepLogs: logs,
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Down()) }()
	node, kind := c.Nodes[0], kindOf(l.specs[0])
	if err := r.prepare(ctx, node, kind); err != nil {
		return fmt.Errorf("prepare the node of %s: %w", name, err)
	}
	// The suite finds the kubelet beside itself, and keeps its files there.
	command := []string{"sh", "-ec", `PATH=$1:$PATH; cd "$2"; ln -s "$3" "$4" .; shift 4; exec "$@"`, "sh",
		lab.SystemdFolder, workFolder, c.Cache.Find("e2e_node.test"), r.program}
	command = append(command, r.ginkgoCommand(l, name)...)
	if kind.perNode > 0 {
		command = append(command, "--fail-fast")
	}
	command = append(command, "./e2e_node.test", "--", "--node-name="+node.Name,
		"--report-dir="+logs, "--server-start-timeout=5m", "--container-runtime-pid-file=", "--dns-domain=cluster.local",
		"--kubelet-config-file="+baseFile, "--kubelet-flags=--runtime-cgroups=/"+sandbox.Leaf)
	if r.Gates != "" {
		command = append(command, "--feature-gates="+r.Gates, "--service-feature-gates="+r.Gates)
	}
	if r.Agent == lab.Keelson {
		command = append(command, kind.keelsonFlags...)
	}
	return r.runLane(node.Command(ctx, slices.Concat(command, kind.flags)...), l)
}

func (r nodeRun) prepare(ctx context.Context, node *lab.Node, kind nodeKind) error {
	script := func(text string, args ...string) error {
		_, err := node.Run(ctx, append([]string{"sh", "-ec", text, "sh"}, args...)...)
		return err
	}
	if err := errors.Join(script(hideHugePages), node.Confine(ctx, kind.limits())); err != nil {
		return err
	}
	return errors.Join(
		node.StartSystemd(ctx),
		script(runInRootCgroup),
		script(nameByDigest, fmt.Sprintf("%s:%d/%s", sandbox.HubIP, sandbox.RegistryPort, images.BusyboxByDigest), r.digestName),
		node.WriteFile(ctx, baseFile, baseConfig, 0o644),
		node.WriteFile(ctx, providersFile, providersConfig, 0o644),
		node.WriteFile(ctx, workFolder+"/lab-credentials", provider, 0o755))
}
