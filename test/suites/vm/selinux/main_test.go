// Package selinux runs confined pods in a virtual machine that enforces Debian's SELinux policy.
//
// The tests need root and bin/keelson, and run one after another on one machine. KEELSON_TEST_LAB may name a running
// lab with no nodes, whose machine is then kept.
package selinux

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"keelson/test/harness/csi/attach"
	"keelson/test/harness/csi/loop"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/vm/machine"
)

const (
	config = `
cgroupDriver: systemd
runtimeRequestTimeout: 5m
featureGates: {SELinuxMount: true}
`
	driverManifest = `
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: ` + loop.Name + `}
spec: {attachRequired: true, seLinuxMount: true}
`
	// store is the driver's folder in the machine.
	store       = loop.Store("/var/lib/loopcsi")
	startDriver = `mkdir -p "$1"; modprobe loop
systemctl is-active loopcsi || systemd-run --unit=loopcsi /usr/bin/loopcsi -store "$1" -node "$2" \
	-socket /var/lib/kubelet/plugins/loop/csi.sock -registry /var/lib/kubelet/plugins_registry`
)

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	vm      *machine.Machine
)

func TestMain(m *testing.M) { labtest.Main(m, lab.Options{Name: "selinux"}, prepare) }

func prepare(c *lab.Cluster) error {
	cluster, vm = c, machine.New(c, machine.Options{SELinux: true})
	ctx, cancel := context.WithTimeout(context.Background(), 40*time.Minute)
	defer cancel()
	startKeelson := func(ctx context.Context) error { return vm.StartKeelson(ctx, lab.Agent{Config: config, NoProxy: true}) }
	for _, step := range []func(context.Context) error{vm.Start, requireEnforcing, vm.StartRuntime, startKeelson, addDriver} {
		if err := step(ctx); err != nil {
			return fmt.Errorf("%w\n%s", err, explainMachine())
		}
	}
	return nil
}

func requireEnforcing(ctx context.Context) error {
	mode, err := vm.ReadFile(ctx, "/sys/fs/selinux/enforce")
	return errors.Join(err, labtest.Want(mode == "1", "SELinux is not enforcing: %q", mode))
}

func addDriver(ctx context.Context) error {
	program := filepath.Join(cluster.Dir, "loopcsi")
	if err := machine.Build(ctx, "./harness/cmd/loopcsi", program); err != nil {
		return err
	}
	if err := errors.Join(vm.CopyIn(ctx, program, "/usr/bin/loopcsi", 0o755), cluster.Apply(ctx, driverManifest)); err != nil {
		return err
	}
	go attach.Attacher{Client: cluster.Client, Driver: loop.Name, Controller: controller{}}.Run(context.Background())
	_, err := vm.Shell(ctx, startDriver, string(store), vm.Name)
	return err
}

// A controller attaches volumes by writing to the driver's store, since the driver's socket is inside the machine.
type controller struct{ csi.ControllerClient }

func (controller) ControllerPublishVolume(ctx context.Context, r *csi.ControllerPublishVolumeRequest, _ ...grpc.CallOption) (*csi.ControllerPublishVolumeResponse, error) {
	_, err := vm.Shell(ctx, `ln -sfn "$1" "$2/$3.attached"`, r.NodeId, string(store), r.VolumeId)
	return &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"node": r.NodeId}}, err
}

func (controller) ControllerUnpublishVolume(ctx context.Context, r *csi.ControllerUnpublishVolumeRequest, _ ...grpc.CallOption) (*csi.ControllerUnpublishVolumeResponse, error) {
	_, err := vm.Shell(ctx, `rm -f "$1/$2.attached"`, string(store), r.VolumeId)
	return &csi.ControllerUnpublishVolumeResponse{}, err
}

// explainMachine describes the machine, and lists what SELinux has refused.
func explainMachine() string {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	denials, _ := vm.Shell(ctx, "journalctl --quiet --output=cat | grep 'permissive=0' | tail -n 30") // Explain says why it does not answer
	return vm.Explain(ctx) + "\n--- denials\n" + denials
}
