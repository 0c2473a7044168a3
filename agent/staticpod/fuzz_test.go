package staticpod

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/internal/podspec"
)

const fuzzedManifest = `apiVersion: v1
kind: Pod
metadata: {name: web, namespace: shop}
spec:
  hostAliases: [{ip: 192.0.2.1, hostnames: [db]}]
  containers:
  - name: app
    image: web
    resources: {limits: {cpu: 1}}
    volumeMounts: [{name: facts, mountPath: /facts, subPath: a/b}]
  volumes:
  - name: facts
    downwardAPI: {items: [{path: a/b, fieldRef: {fieldPath: metadata.name}}]}
`

// FuzzManifests checks that an accepted pod has only names and paths that stay
// in their folders, and that it is the same pod once it is saved as JSON.
func FuzzManifests(f *testing.F) {
	f.Add(fuzzedManifest)
	f.Add("---\n# two\n---\n" + fuzzedManifest + "---\n" + strings.Replace(fuzzedManifest, "web", "api", 1))
	f.Add(`{"apiVersion":"v1","kind":"List","items":[null,{"metadata":{"name":"a"},"spec":{"containers":[{"name":"a","image":"a"}]}}]}`)
	for _, word := range []string{"web", "shop", "app", "facts", "a/b"} {
		f.Add(strings.ReplaceAll(fuzzedManifest, word, "a/../../b"))
	}
	f.Fuzz(func(t *testing.T, text string) {
		manifests, _, err := parse([]byte(text), "node", podspec.SourceFile)
		if err != nil {
			return
		}
		for _, m := range manifests {
			names, paths := namesAndPaths(m.Pod)
			for _, name := range names {
				if name == "" || strings.HasPrefix(name, ".") || strings.ContainsAny(name, "/_ \n\x00") {
					t.Fatalf("the name %q is accepted", name)
				}
			}
			for _, path := range paths {
				if path != "" && !filepath.IsLocal(path) {
					t.Fatalf("the path %q is accepted", path)
				}
			}
			saved := m.Pod.DeepCopy()
			saved.APIVersion, saved.Kind, saved.Name = "v1", "Pod", strings.TrimSuffix(saved.Name, "-node")
			data, err := json.Marshal(saved)
			if err != nil {
				t.Fatal(err)
			}
			if again, _, err := parse(data, "node", podspec.SourceFile); err != nil || again[0].Digest != m.Digest {
				t.Fatalf("%s is another pod (error: %v)", data, err)
			}
		}
	})
}

func namesAndPaths(pod *v1.Pod) (names, paths []string) {
	names = []string{pod.Name, pod.Namespace}
	for c := range podspec.Containers(pod) {
		names = append(names, c.Name)
		for _, mount := range c.VolumeMounts {
			paths = append(paths, mount.SubPath)
		}
	}
	for _, volume := range pod.Spec.Volumes {
		names = append(names, volume.Name)
		if volume.DownwardAPI != nil {
			for _, item := range volume.DownwardAPI.Items {
				paths = append(paths, item.Path)
			}
		}
	}
	return names, paths
}
