package outages

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

const (
	keptDir     = "/var/lib/kubelet/keelson_offline"
	wentOffline = "going by what was kept"
)

// needs is all that the pod "web" reads from the API. Its arguments are the namespace and the board.
const needs = `
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings, namespace: %[1]s}, data: {key: blue}}
---
{apiVersion: v1, kind: Secret, metadata: {name: password, namespace: %[1]s}, stringData: {key: hush}}
---
{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: %[1]s}, handler: test-handler}
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: %[1]s}
spec: {capacity: {storage: 1Mi}, accessModes: [ReadWriteOnce], storageClassName: "", hostPath: {path: %[2]s}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, namespace: %[1]s}
spec: {volumeName: %[1]s, accessModes: [ReadWriteOnce], storageClassName: "", resources: {requests: {storage: 1Mi}}}
`

// needyPod describes a pod that serves a word from each thing that it needs.
func (f *fixture) needyPod() *v1.Pod {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, fmt.Sprintf(needs, f.NS, f.board)))
	f.On(node, "echo stored >"+f.board+"/word")
	_, err := cluster.Kubectl(f.Ctx, "label", "node", node.Name, f.NS+"=chosen")
	f.Must(err)
	pod := f.pod("web", serving("[ -s /var/run/secrets/kubernetes.io/serviceaccount/token ] && echo $COLOUR $(cat /secret/key) $(cat /data/word) $WEB_SERVICE_HOST"))
	pod.Spec.RuntimeClassName, pod.Spec.NodeSelector = &f.NS, map[string]string{f.NS: "chosen"}
	pod.Spec.Volumes = append(pod.Spec.Volumes,
		v1.Volume{Name: "secret", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "password"}}},
		v1.Volume{Name: "absent", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "absent", Optional: new(true)}}},
		v1.Volume{Name: "data", VolumeSource: v1.VolumeSource{PersistentVolumeClaim: &v1.PersistentVolumeClaimVolumeSource{ClaimName: "data"}}})
	app := &pod.Spec.Containers[0]
	for _, name := range []string{"secret", "absent", "data"} {
		app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name})
	}
	app.Env = []v1.EnvVar{{Name: "COLOUR", ValueFrom: &v1.EnvVarSource{
		ConfigMapKeyRef: &v1.ConfigMapKeySelector{LocalObjectReference: v1.LocalObjectReference{Name: "settings"}, Key: "key"},
	}}}
	return pod
}

// rebootOffline stops the agent as a shutdown would, which writes what is pending, and boots the node again.
func (f *fixture) rebootOffline(meanwhile func()) {
	f.Helper()
	agent := node.Agent()
	f.Must(node.Stop(f.Ctx))
	f.Must(node.PowerOff(f.Ctx))
	f.Must(node.PowerOn(f.Ctx))
	meanwhile()
	start := len(labtest.AgentLog(node))
	f.Must(node.Start(f.Ctx, agent))
	f.Eventually("the agent to stop waiting for the API server", func() error {
		return labtest.Want(strings.Contains(labtest.AgentLog(node)[start:], wentOffline), "its log does not say so")
	})
}

func TestARebootWithNoAPIServerStartsPodsAndServices(t *testing.T) {
	f := begin(t)
	ip, needy := f.expose("web"), f.needyPod()
	f.RestartAgent(node, "--offline-restart") // after the Service, so that the pod's environment has it
	serves := answers(ip, "blue hush stored "+ip, 2*time.Second)
	f.Create(needy)
	f.Create(f.job("early"))
	doomed, late := f.Start(f.pod("doomed", labtest.Idle)), f.Start(f.job("late"))
	f.cue("early")
	f.AwaitEnd("early", v1.PodSucceeded)
	before := f.Await("web", "is Ready", labtest.IsReady)
	f.Eventually("the Service", serves)

	heal := f.cutOff()
	f.cue("late")
	f.Eventually("a job to end unknown to the API server", f.hasStopped(late))
	f.Delete("doomed", 0)
	f.rebootOffline(func() {})
	f.Eventually("the Service, with no API server", serves)
	f.Eventually("the pod whose deletion the node missed to run", f.hasRun("doomed", 2))
	if open := f.On(node, "find "+keptDir+" -perm /077 -o ! -user 0"); open != "" {
		t.Errorf("others than root can read %s", open)
	}

	heal()
	after := f.Await("web", "shows the reboot", labtest.Restarted("app", 1))
	if after.Status.PodIP == before.Status.PodIP {
		t.Errorf("the pod kept the address %s, so the Service was not shown to follow it", after.Status.PodIP)
	}
	f.AwaitEnd("late", v1.PodSucceeded)
	f.Eventually("the deleted pod to stop", f.hasStopped(doomed))
	f.Settle(node)
	f.Eventually("the Service, with the API server", serves)
	f.Must(errors.Join(f.hasRun("web", 2)(), f.hasRun("early", 1)(), f.hasRun("late", 1)(), f.RunsOnly(node, after)))

	secrets := func() string { return f.On(node, "find "+keptDir+" -name 'secret-*' -o -name 'pod-*'") }
	f.Must(labtest.Want(secrets() != "", "no Secret or token is found on disk"))
	f.Delete("web", 1)
	f.Eventually("the Secrets and tokens to leave the disk", func() error {
		left := secrets()
		return labtest.Want(left == "", "it has %s", left)
	})
	f.RestartAgent(node)
	f.Eventually("all to go with the flag", func() error {
		_, err := node.Run(f.Ctx, "test", "!", "-e", keptDir)
		return err
	})
}

func TestADamagedCopyIsSetAsideAndCostsNoPodItsData(t *testing.T) {
	f := begin(t)
	f.RestartAgent(node, "--offline-restart")
	pod := f.pod("hoarder", "echo run >>/scratch/runs; "+labtest.Idle)
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "scratch", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}})
	app := &pod.Spec.Containers[0]
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: "scratch", MountPath: "/scratch"})
	pod = f.Start(pod)
	f.Eventually("the first run", f.Prints(pod, "wc -l </scratch/runs", "1"))

	heal := f.cutOff()
	f.rebootOffline(func() { f.On(node, "truncate --no-create -s 120 "+keptDir+"/pods") })
	f.On(node, "test -e "+keptDir+"/pods.corrupt")
	f.Throughout(2*time.Second, f.hasRun("hoarder", 1))

	heal()
	pod = f.Await(pod.Name, "runs again", labtest.Restarted("app", 1))
	f.Eventually("both runs to be in its emptyDir", f.Prints(pod, "wc -l </scratch/runs", "2"))
}
