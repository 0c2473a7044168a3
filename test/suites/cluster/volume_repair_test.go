package cluster

import (
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/test/harness/labtest"
)

// readVolumes prints volumesRead in a pod from startWithVolumes.
const (
	readVolumes = "echo $(cat /settings/colour) $(head -c 3 /var/run/secrets/kubernetes.io/serviceaccount/token) $(touch /scratch/file && echo writable)"
	volumesRead = "red eyJ writable"
)

// startWithVolumes returns a pod that logs what its volumes held when it started, and the folder of its volumes.
// Its ConfigMap is deleted, so the node has only what it remembers.
func (f *fixture) startWithVolumes() (pod *v1.Pod, dir string) {
	f.Helper()
	app := labtest.Shell("app", readVolumes+"; "+labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: "scratch", MountPath: "/scratch"}}
	pod = f.configuredPod(node1, app)
	pod.Spec.Volumes = append(pod.Spec.Volumes, v1.Volume{Name: "scratch"})
	pod = f.Start(pod)
	f.Must(client.CoreV1().ConfigMaps(f.NS).Delete(f.Ctx, "settings", metav1.DeleteOptions{}))
	f.AwaitEvent(pod.Name, "FailedMount", "keeps its files")
	return pod, "/var/lib/kubelet/pods/" + string(pod.UID) + "/volumes"
}

func (f *fixture) awaitRestartOnWholeVolumes(pod *v1.Pod) {
	f.Helper()
	f.Await(pod.Name, "has restarted", labtest.Restarted("app", 1))
	var logged string
	f.Eventually("the new container's first line", func() error {
		logged = f.Logs(pod.Name, v1.PodLogOptions{})
		return labtest.Want(logged != "", "its log is empty")
	})
	f.Must(labtest.Want(logged == volumesRead+"\n", "it started with %q, want %q", logged, volumesRead))
}

func TestARunningContainerGetsRemovedFilesBack(t *testing.T) {
	f := parallel(t)
	pod, dir := f.startWithVolumes()
	for _, script := range []string{"find " + dir + " -type f -delete", "find " + dir + " -mindepth 3 -delete", "echo bad >" + dir + "/*configmap/settings/colour"} {
		// The node may be putting files back meanwhile. Only bash expands a pattern after ">".
		_, _ = node1.Run(f.Ctx, "bash", "-c", script)
		f.Eventually("the files to be back after "+script, f.Prints(pod, readVolumes, volumesRead))
	}
	f.AwaitEvent(pod.Name, "VolumeDamaged", `"settings"`)
	f.AssertUndisturbed(pod)
}

func TestNoContainerStartsOnAVolumeThatLacksItsFiles(t *testing.T) {
	f := parallel(t)
	pod, dir := f.startWithVolumes()
	_, containers := f.InRuntime(node1, pod)
	runtime, disconnect := f.Runtime(node1)
	defer disconnect()
	f.On(node1, "find "+dir+" -type f -delete")
	_, err := runtime.StopContainer(f.Ctx, &rt.StopContainerRequest{ContainerId: containers[0].GetId()})
	f.Must(err)
	f.awaitRestartOnWholeVolumes(pod)
}

func TestAContainerIsRestartedWhenItsVolumesFolderIsGone(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{
		"configmap": "rm -r $V/*configmap", "emptydir": "rm -r $V/*empty-dir/scratch", "tmpfs": "umount $V/*projected/*",
		"pod": "umount $V/*projected/* && rm -r ${V%/*}",
	} {
		t.Run(name, func(t *testing.T) {
			f := parallel(t)
			pod, dir := f.startWithVolumes()
			f.On(node1, "V="+dir+"; "+script)
			f.awaitRestartOnWholeVolumes(pod)
		})
	}
}
