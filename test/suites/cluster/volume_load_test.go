package cluster

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"keelson/test/harness/labtest"
)

// heldBy returns a process's resident memory in KiB, and how many descriptors it has.
func heldBy(pid int) (memory, descriptors int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // the caller checks for 0
	if _, rest, found := strings.Cut(string(status), "VmRSS:"); found {
		memory, _ = strconv.Atoi(strings.Fields(rest)[0])
	}
	open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	return memory, len(open)
}

func (f *fixture) createConfigMap(name string, data map[string]string) {
	f.Helper()
	_, err := client.CoreV1().ConfigMaps(f.NS).Create(f.Ctx, &v1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}, Data: data}, metav1.CreateOptions{})
	f.Must(err)
}

func addVolume(pod *v1.Pod, volume v1.Volume, subPath string) {
	app := &pod.Spec.Containers[0]
	pod.Spec.Volumes = append(pod.Spec.Volumes, volume)
	app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: volume.Name, MountPath: "/v/" + volume.Name, SubPath: subPath})
}

// podOfManyVolumes has 200 volumes and 100 subPaths, of 52 objects.
func (f *fixture) podOfManyVolumes() *v1.Pod {
	f.Helper()
	pod := labtest.NewPod("volumes", node1, labtest.Shell("app", labtest.Idle))
	for i := range 50 {
		name := fmt.Sprint("small", i)
		f.createConfigMap(name, map[string]string{"a": name})
		addVolume(pod, configMapVolume(name, name), "")
		addVolume(pod, configMapVolume(name+"-part", name), "a")
		addVolume(pod, configMapVolume(name+"-edited", "edited"), "")
		addVolume(pod, v1.Volume{Name: name + "-secret", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "edited"}}}, "a")
	}
	return pod
}

// podOfManyFiles has 5,000 keys with long names, and 200 files that each repeat 100 KiB of annotations.
func (f *fixture) podOfManyFiles() *v1.Pod {
	f.Helper()
	keys, fields := map[string]string{}, &v1.DownwardAPIVolumeSource{}
	for i := range 5000 {
		keys[fmt.Sprintf("%0100d", i)] = ""
	}
	for i := range 200 {
		fields.Items = append(fields.Items, v1.DownwardAPIVolumeFile{Path: fmt.Sprint(i), FieldRef: &v1.ObjectFieldSelector{FieldPath: "metadata.annotations"}})
	}
	f.createConfigMap("keys", keys)
	pod := labtest.NewPod("files", node1, labtest.Shell("app", labtest.Idle))
	pod.Annotations = map[string]string{"long": strings.Repeat("x", 100<<10)}
	addVolume(pod, configMapVolume("keys", "keys"), "")
	addVolume(pod, v1.Volume{Name: "fields", VolumeSource: v1.VolumeSource{DownwardAPI: fields}}, "")
	return pod
}

func TestTenTimesTheVolumesAndEditsLeaveTheAgentWithinTwiceItsSize(t *testing.T) {
	if testing.Short() {
		t.Skip("takes half a minute")
	}
	f := serial(t)
	f.RestartAgent(node1)
	f.Settle(node1)
	pid := node1.PIDs()[0]
	restingMemory, restingDescriptors := heldBy(pid)
	var memory, descriptors int
	ctx, stop := context.WithCancel(f.Ctx)
	var sampling sync.WaitGroup
	f.Cleanup(func() { stop(); sampling.Wait() })
	sampling.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			m, d := heldBy(pid)
			memory, descriptors = max(memory, m), max(descriptors, d)
		}
	})

	f.keepEditing()
	f.Start(f.podOfManyVolumes())
	wide := f.Start(f.podOfManyFiles())
	for i := range 50 {
		_, err := f.Pods.Patch(f.Ctx, wide.Name, types.MergePatchType, fmt.Appendf(nil, `{"metadata": {"annotations": {"edit": "%d"}}}`, i), metav1.PatchOptions{})
		f.Must(err)
		time.Sleep(100 * time.Millisecond)
	}
	f.Settle(node1)
	f.Eventually("the last edit to reach the files", f.Prints(wide, "head -n 1 /v/fields/199", `edit="49"`))

	stop()
	sampling.Wait()
	t.Logf("memory went from %d to %d KiB, and descriptors from %d to %d", restingMemory, memory, restingDescriptors, descriptors)
	if restingMemory == 0 || memory > 2*restingMemory || descriptors > 2*restingDescriptors {
		t.Error("want each at most doubled")
	}
}
