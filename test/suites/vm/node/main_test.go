// Package node tests Keelson as a systemd unit, on cgroup v2 with the systemd driver, in a virtual machine.
//
// The tests need root and bin/keelson, and run one after another on one machine. If KEELSON_TEST_LAB is set,
// the lab of that name is started unless it runs, and is left running: the next run only replaces Keelson.
package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
	"keelson/test/harness/vm/machine"
)

// image is busybox, with command workload on its PATH.
const image = "registry.lab/vm/workload:1"

const config = `
cgroupDriver: systemd
oomScoreAdj: -999
runtimeRequestTimeout: 5m
podPidsLimit: 200
systemReserved: {cpu: 200m, memory: 256Mi}
memorySwap: {swapBehavior: LimitedSwap}
evictionHard: {memory.available: 1Gi}
evictionPressureTransitionPeriod: 20s
shutdownGracePeriodByPodPriority:
  - {priority: 0, shutdownGracePeriodSeconds: 90}
  - {priority: 1000, shutdownGracePeriodSeconds: 90}
  - {priority: 100000, shutdownGracePeriodSeconds: 90}
`

// furnish gives the machine swap and huge pages, now and after each boot.
const furnish = `
if [ ! -e /swap ]; then
	fallocate -l 512M /swap.new; chmod 600 /swap.new; mkswap /swap.new; mv /swap.new /swap
	echo '/swap none swap defaults 0 0' >>/etc/fstab
fi
swapon -a
echo vm.nr_hugepages=8 >/etc/sysctl.d/huge-pages.conf
sysctl -p /etc/sysctl.d/huge-pages.conf`

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	vm      *machine.Machine
)

func TestMain(m *testing.M) {
	if name := os.Getenv("KEELSON_TEST_LAB"); name != "" {
		if _, err := lab.Attach(name); err != nil {
			kept, err := lab.Up(context.Background(), lab.Options{Name: name})
			if err != nil {
				fmt.Fprintln(os.Stderr, "lab tests:", err)
				os.Exit(1)
			}
			kept.Detach()
		}
	}
	labtest.Main(m, lab.Options{Name: "vm"}, prepare)
}

func prepare(c *lab.Cluster) error {
	cluster, vm = c, machine.New(c, machine.Options{})
	ctx, cancel := context.WithTimeout(context.Background(), 40*time.Minute)
	defer cancel()
	for _, step := range []func(context.Context) error{
		pushImage,
		vm.Start,
		func(ctx context.Context) error { _, err := vm.Shell(ctx, furnish); return err },
		vm.StartRuntime,
		func(ctx context.Context) error {
			return vm.StartKeelson(ctx, lab.Agent{Config: config, ProxyConfig: "mode: ipvs"})
		},
		runFirstPod,
	} {
		if err := step(ctx); err != nil {
			return fmt.Errorf("%w\n%s", err, explainMachine())
		}
	}
	return nil
}

func pushImage(ctx context.Context) error {
	program := filepath.Join(cluster.Dir, "workload")
	if err := machine.Build(ctx, "./harness/vm/workload", program); err != nil {
		return err
	}
	_, err := cluster.PushImage("vm/workload:1", registry.Config{}, registry.Layer{"usr/bin/workload": {Source: program}})
	return err
}

// runFirstPod pulls the images, and spares each test its wait on a node that can run nothing.
func runFirstPod(ctx context.Context) error {
	name := fmt.Sprint("first-", os.Getpid())
	_, _ = fmt.Fprintln(os.Stderr, "Running a first pod")
	if _, err := cluster.Kubectl(ctx, "run", name, "--image="+image, "--command", "--", "workload", "hold", "1"); err != nil {
		return err
	}
	_, err := cluster.Kubectl(ctx, "wait", "--for=condition=Ready", "--timeout=5m", "pod/"+name)
	if err == nil {
		_, err = cluster.Kubectl(ctx, "delete", "--timeout=3m", "pod/"+name)
	}
	if err != nil {
		description, failed := cluster.Kubectl(ctx, "describe", "pod/"+name)
		_, stays := cluster.Kubectl(ctx, "delete", "--force", "--ignore-not-found", "pod/"+name)
		return errors.Join(fmt.Errorf("%w\n%s", err, description), failed, stays)
	}
	return nil
}

// explainMachine describes the machine and its Node, and puts the whole journal with the lab's logs.
func explainMachine() string {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	const template = `{.spec.taints}{"\n"}{range .status.conditions[*]}{.type}={.status} {.message}{"\n"}{end}`
	conditions, _ := cluster.Kubectl(ctx, "get", "node", vm.Name, "-o", "jsonpath="+template) // it may not have registered
	text := "the Node's taints and conditions: " + conditions + "\n" + vm.Explain(ctx)
	if err := vm.SaveJournal(ctx); err != nil {
		text += "\nthe journal was not saved: " + err.Error()
	}
	return text
}
