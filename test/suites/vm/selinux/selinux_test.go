package selinux

import (
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/test/harness/csi/loop"
	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

const (
	red, blue = "s0:c1,c2", "s0:c3,c4"
	fileLabel = "system_u:object_r:container_file_t:"
)

type fixture struct{ *labtest.Fixture }

func begin(t *testing.T) fixture {
	f := fixture{labtest.Begin(t, cluster)}
	f.WaitTimeout = 5 * time.Minute // the processor is emulated
	f.Cleanup(func() {
		if t.Failed() {
			t.Log(explainMachine())
		}
	})
	return f
}

func (f fixture) shell(script string) string {
	f.Helper()
	out, err := vm.Shell(f.Ctx, script)
	f.Must(err)
	return out
}

// wantLabel checks the files in the machine that a pattern matches.
func (f fixture) wantLabel(pattern, want string) {
	f.Helper()
	if got := f.shell("stat --dereference --format=%C " + pattern + " | sort -u"); got != want {
		f.Errorf("%s has the label %q, want %q", pattern, got, want)
	}
}

// newPod describes a pod at a level, whose container app runs a script. volumes and mounts are YAML.
func (f fixture) newPod(name, level, script, volumes, mounts string) *v1.Pod {
	f.Helper()
	pod := labtest.NewPod(name, &lab.Node{Host: lab.Host{Name: vm.Name}}, labtest.Shell("app", script))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	pod.Spec.SecurityContext = &v1.PodSecurityContext{SELinuxOptions: &v1.SELinuxOptions{Level: level}}
	f.Must(yaml.UnmarshalStrict([]byte(volumes), &pod.Spec.Volumes))
	f.Must(yaml.UnmarshalStrict([]byte(mounts), &pod.Spec.Containers[0].VolumeMounts))
	return pod
}

func TestThePluginsFoldersAreOpenToConfinedPods(t *testing.T) {
	f := begin(t)
	f.wantLabel("/var/lib/kubelet/plugins /var/lib/kubelet/plugins_registry /var/lib/kubelet/device-plugins", fileLabel+"s0")
	f.wantLabel("/var/lib/kubelet/pod-resources", f.shell("stat --format=%C /var/lib/kubelet"))
}

func TestAConfinedPodUsesItsOwnFilesAndNoOthers(t *testing.T) {
	f := begin(t)
	f.shell("mkdir -p /var/lib/unlabelled; echo host >/var/lib/unlabelled/file")
	f.Must(cluster.Apply(f.Ctx, `
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {key: one}}
---
{apiVersion: v1, kind: Secret, metadata: {name: login}, stringData: {key: secret}}`, "--namespace="+f.NS))
	const script = `set -e
tr -d '\0' </proc/self/attr/current; echo
grep -c confined /etc/hosts
echo disk >/disk/file; echo memory >/memory/file; cat /disk/file /memory/file
for file in /settings/key /one-key /login/key; do cat $file; echo; done
head -c 3 /var/run/secrets/kubernetes.io/serviceaccount/token; echo
cat /host/file 2>/dev/null || echo denied
until [ "$(cat /settings/key)" = two ]; do sleep 2; done
echo goodbye >/dev/termination-log`
	pod := f.Create(f.newPod("confined", red, script, `
- {name: disk, emptyDir: {}}
- {name: memory, emptyDir: {medium: Memory}}
- {name: settings, configMap: {name: settings}}
- {name: login, secret: {secretName: login}}
- {name: host, hostPath: {path: /var/lib/unlabelled}}`, `
- {name: disk, mountPath: /disk}
- {name: memory, mountPath: /memory}
- {name: settings, mountPath: /settings}
- {name: settings, mountPath: /one-key, subPath: key}
- {name: login, mountPath: /login}
- {name: host, mountPath: /host}`))
	f.Await(pod.Name, "has started", func(p *v1.Pod) bool { return p.Status.Phase != v1.PodPending })
	want := "system_u:system_r:container_t:" + red + " 1 disk memory one one secret eyJ denied"
	f.Eventually("the pod to have used its files", func() error {
		time.Sleep(time.Second)
		got := strings.Join(strings.Fields(f.Logs(pod.Name, v1.PodLogOptions{})), " ")
		return labtest.Want(got == want, "it printed %q, want %q", got, want)
	})
	dir := "/var/lib/kubelet/pods/" + string(pod.UID)
	f.wantLabel(dir+"/etc-hosts "+dir+"/containers/app/* "+dir+"/volumes/*/*", fileLabel+red)

	// The runtime does not label the files of an update.
	f.Must(cluster.Apply(f.Ctx, "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {key: two}}", "--namespace="+f.NS))
	if got := labtest.StatusOf(f.AwaitEnd(pod.Name, v1.PodSucceeded), "app").State.Terminated.Message; got != "goodbye\n" {
		t.Errorf("the termination message is %q", got)
	}
}

// provision makes the claim "data", on a volume of the loop driver that has the file seed.
func (f fixture) provision() {
	f.Helper()
	f.shell(fmt.Sprintf(`d=$(mktemp -d); echo seed >$d/seed; mke2fs -q -t ext4 -d $d %s 16M; rm -r $d`, store.Image(f.NS)))
	f.Must(cluster.Apply(f.Ctx, fmt.Sprintf(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 16Mi}
  csi: {driver: %[2]s, volumeHandle: %[1]s, fsType: ext4}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, namespace: %[1]s}
spec: {volumeName: %[1]s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}`, f.NS, loop.Name)))
}

func (f fixture) user(name, level string) *v1.Pod {
	return f.newPod(name, level, "cat /data/seed >/data/"+name+" && "+labtest.Idle,
		"[{name: data, persistentVolumeClaim: {claimName: data}}]", "[{name: data, mountPath: /data}]")
}

// awaitUse waits until a pod has read and written its volume, and returns the volume's folder and mount options.
func (f fixture) awaitUse(pod *v1.Pod) (dir, options string) {
	f.Helper()
	f.Await(pod.Name, "is Ready", labtest.IsReady)
	dir = fmt.Sprintf("/var/lib/kubelet/pods/%s/volumes/kubernetes.io~csi/%s/mount", pod.UID, f.NS)
	f.Eventually("pod "+pod.Name+" to copy the seed", func() error {
		time.Sleep(time.Second)
		got, err := vm.ReadFile(f.Ctx, dir+"/"+pod.Name)
		return labtest.Want(got == "seed\n", "the copy is %q: %v", got, err)
	})
	return dir, f.shell("findmnt --noheadings --output=OPTIONS --mountpoint " + dir)
}

func TestACSIVolumeHasTheContextOfOnePodAtATime(t *testing.T) {
	f := begin(t)
	f.provision()
	first := f.Create(f.user("first", red))
	if _, options := f.awaitUse(first); !strings.Contains(options, `context="`+fileLabel+red+`"`) {
		t.Errorf("the first pod's mount has the options %s", options)
	}
	second := f.Create(f.user("second", blue))
	f.AwaitEvent(second.Name, "FailedMount", "conflicting SELinux labels")
	f.Must(f.Pods.Delete(f.Ctx, first.Name, metav1.DeleteOptions{}))
	if _, options := f.awaitUse(second); !strings.Contains(options, `context="`+fileLabel+blue+`"`) {
		t.Errorf("the second pod's mount has the options %s", options)
	}
}

func TestUnderThePolicyRecursiveACSIVolumeIsRelabelled(t *testing.T) {
	f := begin(t)
	f.provision()
	pod := f.user("recursive", red)
	pod.Spec.SecurityContext.SELinuxChangePolicy = new(v1.SELinuxChangePolicyRecursive)
	dir, options := f.awaitUse(f.Create(pod))
	if strings.Contains(options, "context=") {
		t.Errorf("the mount has the options %s", options)
	}
	f.wantLabel(dir+"/seed", fileLabel+red)
}
