package storage

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/sandbox"
	"keelson/test/harness/labtest"
)

// podWith describes a pod that has one volume at /data.
func podWith(name string, node *lab.Node, script string, source v1.VolumeSource) *v1.Pod {
	app := labtest.Shell("app", script)
	app.VolumeMounts = []v1.VolumeMount{{Name: "data", MountPath: "/data"}}
	pod := labtest.NewPod(name, node, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "data", VolumeSource: source}}
	return pod
}

const localVolume = `
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  local: {path: %[2]s}
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [%[3]s]}]}]}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: remote, namespace: %[1]s}
spec: {volumeName: %[1]s, storageClassName: "", accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`

// serveFUSE mounts a file system that holds the file "greeting", and returns its path and its server.
func (f fixture) serveFUSE(node *lab.Node) (dir string, pid int) {
	f.Helper()
	program, err := cluster.Cache.LocalTool(f.Ctx, "fusefs")
	f.Must(err)
	dir = "/mnt/" + f.NS
	f.On(node, fmt.Sprintf("mkdir %[1]s %[1]s-source && echo hello >%[1]s-source/greeting", dir))
	f.Must(node.StartDaemon(f.Ctx, "fusefs", program, dir+"-source", dir))
	f.Cleanup(func() {
		f.Must(node.StopDaemon(f.Ctx, "fusefs", syscall.SIGKILL))
		f.On(node, "umount --lazy "+dir)
	})
	f.Eventually("the FUSE mount", func() error {
		_, err := os.Stat(node.Path(dir + "/greeting"))
		return err
	})
	pid, running := node.PID("fusefs")
	f.Must(labtest.Want(running, "the FUSE server has exited"))
	return dir, pid
}

func TestOnlyItsPodWaitsForADeadMount(t *testing.T) {
	f := serial(t)
	dir, server := f.serveFUSE(node1)
	f.Must(cluster.Apply(f.Ctx, fmt.Sprintf(localVolume, f.NS, dir, node1.Name)))
	holder := f.Start(podWith("holder", node1, labtest.Idle, rig.Volume{Claim: "remote"}.Source().VolumeSource))

	f.Must(syscall.Kill(server, syscall.SIGSTOP))
	waiter := f.Create(podWith("waiter", node1, labtest.Idle, v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: dir, Type: new(v1.HostPathDirectory)}}))
	f.Create(podWith("hoarder", node1, "head -c 4000000 /dev/zero >/data/hoard; "+labtest.Idle,
		v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{SizeLimit: resource.NewQuantity(1<<20, resource.BinarySI)}}))

	// Both ends of this volume's life need a write of the Node's status.
	bystanders, _ := f.mount(node1, files("bystander"))
	f.awaitStats(node1, "bystander")
	f.release(bystanders...)
	if ended := f.AwaitEnd("hoarder", v1.PodFailed); ended.Status.Reason != "Evicted" {
		t.Errorf("the pod that overfilled its emptyDir ended with %q, want Evicted", ended.Status.Reason)
	}
	f.Must(f.NodeIsReady(node1))
	f.Must(labtest.Want(!labtest.IsReady(f.Get(waiter.Name)), "a pod started on the dead mount, so this test shows nothing"))

	f.Must(syscall.Kill(server, syscall.SIGCONT))
	f.Must(f.Prints(f.Await(waiter.Name, "is Ready", labtest.IsReady), "cat /data/greeting", "hello")())
	f.AssertUndisturbed(holder)
	for _, pod := range []*v1.Pod{holder, waiter} {
		f.Delete(pod.Name, 5)
		f.AwaitGone(pod.Name)
	}
}

func TestPodDeletedWhileTheAgentWasDownIsCleanedUpAroundItsData(t *testing.T) {
	f := serial(t)
	volumes, _ := f.mount(node1, files("files"), device("device"))
	host := f.Start(podWith("host", node1, labtest.Idle, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}))
	podDir, precious := "/var/lib/kubelet/pods/"+string(host.UID), "/mnt/"+f.NS
	foreign := podDir + "/volumes/kubernetes.io~empty-dir/data/foreign"
	f.On(node1, fmt.Sprintf("mkdir %[1]s %[2]s && touch %[1]s/file && mount --bind %[1]s %[2]s", precious, foreign))

	f.StopAgent(node1, syscall.SIGKILL)
	f.Delete(host.Name, 0)
	for _, v := range volumes {
		f.deleteUsers(v, 0)
	}
	f.StartAgent(node1)
	for _, v := range volumes {
		f.awaitReleased(v)
	}

	intact := func() error {
		_, err := os.Stat(node1.Path(precious + "/file"))
		return err
	}
	f.Throughout(2*time.Second, intact)
	_, _ = node1.Run(f.Ctx, "umount", foreign) // the agent may have done so
	f.Eventually("the pod's folder to go", func() error {
		_, err := os.Lstat(node1.Path(podDir))
		return labtest.Want(os.IsNotExist(err), "it is there (error: %v)", err)
	})
	f.Must(intact())
}

func TestAfterARebootVolumesAreMountedAgainOrReleased(t *testing.T) {
	f := serial(t)
	volumes, _ := f.mount(node2, files("wanted"), files("deleted"))
	wanted, deleted := volumes[0], volumes[1]

	f.StopAgent(node2, syscall.SIGKILL)
	f.stopDriver(node2, syscall.SIGKILL)
	f.Must(node2.PowerOff(f.Ctx))
	f.Must(sandbox.DetachLoops(string(driver.Store)))
	f.Must(node2.PowerOn(f.Ctx))
	for _, v := range volumes {
		f.Eventually("the loop device of "+v.Claim+" to go with the node", func() error { return noDevice(v) })
	}
	f.deleteUsers(deleted, 0)

	// A driver is a pod, so it comes after the agent.
	f.StartAgent(node2)
	f.Settle(node2)
	f.Must(driver.StartDriver(f.Ctx, node2))
	f.Await("wanted", "has restarted", labtest.Restarted("app", 1))
	f.awaitMounted(wanted)
	f.awaitReleased(deleted)
	f.release(wanted)
}

func TestFSGroupOnAHugeVolumeShowsProgressAndHoldsUpNobody(t *testing.T) {
	f := serial(t)
	folders := 1000
	if testing.Short() {
		folders = 5
	}
	v := f.provision(rig.Volume{Claim: "huge", MiB: 1024, Parameters: map[string]string{"inodes": fmt.Sprint(folders * 1100)}})
	f.inside(v, fmt.Sprintf("names=$(seq 1000) && for d in $(seq %d); do mkdir $d && (cd $d && touch $names) || exit; done", folders))
	published := f.hold(v, publish, loop.After)
	pod := user("owner", node1, v)
	pod.Spec.SecurityContext = &v1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
	f.use(v, pod)
	f.awaitReached(published)
	f.Must(published.Release())
	bystander := f.Start(podWith("bystander", node1, labtest.Idle, v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}))

	if !testing.Short() { // five thousand files are done before anyone could look
		f.Must(labtest.Want(!labtest.IsReady(f.Get(pod.Name)), "pod %s started only after a million files had changed hands", bystander.Name))
		f.WaitTimeout *= 4
		progress := regexp.MustCompile(`\d+ (files|done)`).MatchString
		f.Eventually("an event or the waiting message to count files", func() error {
			now := f.Get(pod.Name)
			if waiting := labtest.StatusOf(now, "app").State.Waiting; waiting != nil && progress(waiting.Message) ||
				slices.ContainsFunc(f.Events("involvedObject.name="+pod.Name), func(e v1.Event) bool { return progress(e.Message) }) {
				return nil
			}
			f.Must(labtest.Want(!labtest.IsReady(now), "the pod started, and no progress was shown"))
			return errors.New("neither does")
		})
	}
	pod = f.awaitMounted(v)
	f.Must(f.Prints(pod, `find /data \( ! -group 2000 -o ! -perm -060 \) | head -n 5`, "")())
	f.release(v)
}
