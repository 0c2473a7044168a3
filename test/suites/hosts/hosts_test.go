// Package hosts runs Keelson on a node that is unlike the lab's usual one: its mounts are private, or its kernel
// lacks a system call.
//
// The tests need root and bin/keelson. They start a lab of one node.
package hosts

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const rootDir = "/var/lib/kubelet"

// Set once, before any test runs.
var (
	cluster *lab.Cluster
	node    *lab.Node
)

func TestMain(m *testing.M) {
	labtest.Main(m, lab.Options{Name: "hosts", Nodes: []lab.Agent{{Kind: lab.Keelson}}}, func(c *lab.Cluster) error {
		cluster, node = c, c.Nodes[0]
		return nil
	})
}

// startDriverApart runs the CSI driver in a mount namespace of its own, as its container would have.
func startDriverApart(f *labtest.Fixture) *rig.Rig {
	f.Helper()
	driver, err := rig.Start(f.Ctx, cluster)
	f.Must(err)
	program, err := cluster.Cache.LocalTool(f.Ctx, "loopcsi")
	f.Must(err)
	f.Cleanup(func() { f.Must(driver.Stop(context.Background())) })
	f.Must(node.StopDaemon(f.Ctx, rig.Daemon, syscall.SIGTERM))
	f.Must(node.StartDaemon(f.Ctx, rig.Daemon, "unshare", "--mount", "--propagation=unchanged", program, "-store", string(driver.Store),
		"-node", rig.NodeID(node), "-socket", rootDir+"/plugins/"+loop.Name+"/csi.sock", "-registry", rootDir+"/plugins_registry"))
	return driver
}

func TestADriversMountsReachPodsFromARootFolderOnAPrivateMount(t *testing.T) {
	f := labtest.Begin(t, cluster)
	earlier := f.Start(labtest.NewPod("earlier", node, labtest.Shell("app", labtest.Idle)))
	f.StopAgent(node, syscall.SIGTERM)
	f.On(node, "mount --make-rprivate /var/lib")
	f.StartAgent(node)
	f.Settle(node)

	driver := startDriverApart(f)
	volume := rig.Volume{Namespace: f.NS, Claim: "data"}
	f.Must(driver.Provision(f.Ctx, volume))
	app := labtest.Shell("app", labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: volume.Claim, MountPath: "/data"}}
	user := labtest.NewPod("user", node, app)
	user.Spec.Volumes = []v1.Volume{volume.Source()}
	user = f.Start(user)
	// An empty folder in the volume's place would not have it.
	f.Eventually("the pod to see the volume's file system", f.Prints(user, "ls /data", "lost+found"))

	f.RestartAgent(node)
	f.Settle(node)
	if got := f.On(node, "findmnt --noheadings --output=PROPAGATION --mountpoint "+rootDir); got != "shared" {
		t.Errorf("after two starts, the mounts at the root folder are %q, want one that is shared", got)
	}
	f.AssertUndisturbed(earlier)
	f.On(node, fmt.Sprintf("test -s %s/pods/%s/volumes/kubernetes.io~projected/*/token", rootDir, earlier.UID))
	for _, pod := range []*v1.Pod{earlier, user} {
		f.Delete(pod.Name, 1)
		f.AwaitGone(pod.Name)
		f.Eventually("the folder and mounts of pod "+pod.Name+" to go", func() error {
			left := f.On(node, fmt.Sprintf("ls %s/pods | cat - /proc/self/mountinfo | grep %s || true", rootDir, pod.UID))
			return labtest.Want(left == "", "the node has %s", left)
		})
	}
	f.Must(driver.AwaitDetached(f.Ctx, volume))
}

func TestAnOldKernelIsRefusedByName(t *testing.T) {
	f := labtest.Begin(t, cluster)
	keelson, err := labtest.Program()
	f.Must(err)
	nosyscall, err := cluster.Cache.LocalTool(f.Ctx, "nosyscall")
	f.Must(err)
	flags := []string{"--kubeconfig=" + lab.KubeletKubeconfig, "--config=" + lab.KubeletConfigFile}
	doctor := slices.Concat([]string{keelson, "doctor", "--no-proxy", "--"}, flags)
	if report, err := node.Run(f.Ctx, doctor...); err != nil {
		t.Fatalf("the doctor refuses the lab's own kernel: %v\n%s", err, report)
	}
	for call, number := range map[string]int{"openat2": unix.SYS_OPENAT2, "statx": unix.SYS_STATX} {
		for name, command := range map[string][]string{"the doctor": doctor, "the start": append([]string{keelson}, flags...)} {
			ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
			output, err := node.Command(ctx, append([]string{nosyscall, fmt.Sprint(number)}, command...)...).CombinedOutput()
			if text := string(output); err == nil || ctx.Err() != nil || !strings.Contains(text, "Linux 5.8: "+call+": function not implemented") {
				t.Errorf("without %s, %s ended with %v (%v):\n%s", call, name, err, ctx.Err(), text)
			}
			cancel()
		}
	}
}
