package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
)

// A pair is a ConfigMap and a Secret of one name. In each version, the keys a and b of both hold the same word.
type pair struct {
	r    *run
	name string
}

func (p pair) objects(word string) (*v1.ConfigMap, *v1.Secret) {
	meta, data := metav1.ObjectMeta{Name: p.name}, map[string]string{"a": word, "b": word}
	return &v1.ConfigMap{ObjectMeta: meta, Data: data}, &v1.Secret{ObjectMeta: meta, StringData: data}
}

func (p pair) create(ctx context.Context, word string) error {
	core := p.r.cluster.Client.CoreV1()
	configMap, secret := p.objects(word)
	_, noMap := core.ConfigMaps(namespace).Create(ctx, configMap, metav1.CreateOptions{})
	_, noSecret := core.Secrets(namespace).Create(ctx, secret, metav1.CreateOptions{})
	return errors.Join(noMap, noSecret)
}

func (p pair) update(ctx context.Context, word string) error {
	core := p.r.cluster.Client.CoreV1()
	configMap, secret := p.objects(word)
	_, noMap := core.ConfigMaps(namespace).Update(ctx, configMap, metav1.UpdateOptions{})
	_, noSecret := core.Secrets(namespace).Update(ctx, secret, metav1.UpdateOptions{})
	return errors.Join(noMap, noSecret)
}

func (p pair) delete(ctx context.Context) error {
	core := p.r.cluster.Client.CoreV1()
	return errors.Join(core.ConfigMaps(namespace).Delete(ctx, p.name, metav1.DeleteOptions{}), core.Secrets(namespace).Delete(ctx, p.name, metav1.DeleteOptions{}))
}

// mountIn gives a pod's container /config and /secret, and their key a by subPath as /config-a and /secret-a.
func (p pair) mountIn(pod *v1.Pod) {
	pod.Spec.Volumes = append(pod.Spec.Volumes,
		v1.Volume{Name: "config", VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{LocalObjectReference: v1.LocalObjectReference{Name: p.name}}}},
		v1.Volume{Name: "secret", VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: p.name}}})
	app := &pod.Spec.Containers[0]
	for _, name := range []string{"config", "secret"} {
		app.VolumeMounts = append(app.VolumeMounts, v1.VolumeMount{Name: name, MountPath: "/" + name}, v1.VolumeMount{Name: name, MountPath: "/" + name + "-a", SubPath: "a"})
	}
}

// seenAtStart returns the line that each run of a pod's container has left in the journal.
func (n *node) seenAtStart(ctx context.Context, pod string) ([]string, error) {
	text, err := n.ReadFile(ctx, journalDir+"/"+pod+".seen")
	return labtest.Lines(text), err
}

// lookAtVersions notes two readings from each source. A reader of a volume holds on to one version through
// the link ..data, and starts again if that version is removed under it.
const lookAtVersions = `
both() { until words=$(cd "$1/..data" && cat a b); do sleep 0.1; done; echo "$words"; }
echo "$CONFIG_a$CONFIG_b $SECRET_a$SECRET_b $(cat /config-a /config-a) $(cat /secret-a /secret-a) $(both /config) $(both /secret)" >>"/journal/$POD.seen"
`

// isWhole reports whether each source gave lookAtVersions one version, and all of it.
func isWhole(seen string) bool {
	sources, twice := strings.Split(seen, " "), regexp.MustCompile(`^<(\d+)><(\d+)>$`)
	for _, source := range sources {
		if m := twice.FindStringSubmatch(source); m == nil || m[1] != m[2] {
			return false
		}
	}
	return len(sources) == 6
}

// lostMount returns the runtime's complaint if a start has failed because the source of a mount was gone. No fault explains that.
func lostMount(pod *v1.Pod) string {
	for _, s := range pod.Status.ContainerStatuses {
		for _, end := range []*v1.ContainerStateTerminated{s.State.Terminated, s.LastTerminationState.Terminated} {
			if end != nil && end.Reason == "StartError" && regexp.MustCompile(`error mounting "/var/lib/kubelet/.*no such file`).MatchString(end.Message) {
				return end.Message
			}
		}
	}
	return ""
}

// edited starts while its ConfigMap and its Secret are edited without a pause.
func (r *run) edited(ctx context.Context, n *node, name string, _ *rand.Rand) error {
	objects, version := pair{r, name}, 0
	if err := objects.create(ctx, "<0>"); err != nil {
		return err
	}
	app := container("app", lookAtVersions+labtest.Idle)
	app.EnvFrom = []v1.EnvFromSource{
		{Prefix: "CONFIG_", ConfigMapRef: &v1.ConfigMapEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: name}}},
		{Prefix: "SECRET_", SecretRef: &v1.SecretEnvSource{LocalObjectReference: v1.LocalObjectReference{Name: name}}},
	}
	pod := newPod(name, n, app)
	objects.mountIn(pod)
	edit := func() error {
		version++
		r.results.count("edits of a starting pod's ConfigMap and Secret", 1)
		return objects.update(ctx, fmt.Sprintf("<%d>", version))
	}
	if err := whileRepeating(ctx, edit, func() (err error) {
		if _, err := r.pods().Create(ctx, pod, metav1.CreateOptions{}); err != nil {
			return err
		}
		if pod, err = r.await(ctx, name, "Ready", func(p *v1.Pod) bool { return labtest.IsReady(p) || lostMount(p) != "" }); err != nil {
			return err
		}
		if complaint := lostMount(pod); complaint != "" {
			r.results.problem(fmt.Errorf("pod %s had a StartError while its objects were edited: %s", name, complaint))
			return nil
		}
		return eventually(ctx, "its container to read its volumes", func() error {
			seen, err := n.seenAtStart(ctx, name)
			for _, line := range seen {
				r.results.problem(labtest.Want(isWhole(line), "pod %s saw no whole version in its variables, subPaths or volumes: %q", name, line))
			}
			return errors.Join(err, labtest.Want(len(seen) > 0, "it has not"))
		})
	}); err != nil {
		return err
	}
	return errors.Join(r.deletePod(ctx, n, name), objects.delete(ctx))
}
