package staticpod

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/podspec"
)

const web = `apiVersion: v1
kind: Pod
metadata:
  name: web
spec:
  containers:
  - name: app
    image: nginx:1
`

func mustParse(t *testing.T, text string) []manifest {
	t.Helper()
	manifests, _, err := parse([]byte(text), "node1", podspec.SourceFile)
	if err != nil {
		t.Fatal(err)
	}
	return manifests
}

func TestSpellingDoesNotChangeTheDigest(t *testing.T) {
	const item = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": {"containers": [{"name": "app", "image": "nginx:1"}]}}`
	want := mustParse(t, web)[0].Digest
	for name, text := range map[string]string{
		"CRLF":           strings.ReplaceAll(web, "\n", "\r\n"),
		"BOM":            "\ufeff" + web,
		"markers":        "# the front end\n---\n" + web + "---\n# the end\n",
		"JSON with tabs": strings.ReplaceAll(item, ", ", ",\n\t"),
		"PodList":        `{"apiVersion": "v1", "kind": "PodList", "items": [` + item + `]}`,
		"stated default": web + "  restartPolicy: Always\n",
		"kubectl get":    strings.Replace(web, "name: web", "name: web\n  uid: ../x\n  resourceVersion: '7'", 1) + "status:\n  phase: Failed\n",
	} {
		t.Run(name, func(t *testing.T) {
			if got := mustParse(t, text); len(got) != 1 || got[0].Digest != want {
				t.Errorf("got %+v, want digest %s", got, want)
			}
		})
	}
}

func TestAnotherNodeOrAnEditChangesTheUID(t *testing.T) {
	base := ownUID(mustParse(t, web)[0].Digest)
	elsewhere, _, err := parse([]byte(web), "node2", podspec.SourceFile)
	if err != nil {
		t.Fatal(err)
	}
	if ownUID(elsewhere[0].Digest) == base || ownUID(mustParse(t, web+"    args: [a]\n")[0].Digest) == base {
		t.Error("the UID stayed")
	}
	if !isOwnUID(base) || isOwnUID(kubeletUID) || isOwnUID("short") {
		t.Error("isOwnUID does not tell UIDs apart")
	}
}

// A change here would restart every static pod, the control plane's too, on upgrade.
func TestUIDIsStableAcrossReleases(t *testing.T) {
	if got, want := string(ownUID(mustParse(t, web)[0].Digest)), "8161ac51dc537fb9135c311794b37ad8"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestDefaultsAreTheAPIServers(t *testing.T) {
	got := mustParse(t, `
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  hostNetwork: yes
  tolerations: [{operator: Exists, effect: NoExecute, tolerationSeconds: 5}]
  resources: {limits: {cpu: 2, memory: 1Gi}}
  volumes:
  - name: scratch
  - {name: host, hostPath: {path: /srv}}
  - {name: info, projected: {sources: [downwardAPI: {items: [{path: n1, mode: 0400, fieldRef: {fieldPath: metadata.name}}]}]}}
  containers:
  - name: app
    image: registry.example:5000/app
    ports: [containerPort: 80]
    env: [{name: IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
    resources: {limits: {cpu: 0.0001}}
    livenessProbe: {httpGet: {port: 80}}
    readinessProbe: {grpc: {port: 81}, periodSeconds: 2}
    lifecycle: {preStop: {httpGet: {port: 80}}}
`)[0].Pod
	var want v1.Pod
	if err := yaml.UnmarshalStrict([]byte(`
metadata: {name: web-node1, namespace: default, annotations: {kubernetes.io/config.source: file}}
spec:
  nodeName: node1
  hostNetwork: true
  dnsPolicy: ClusterFirst
  restartPolicy: Always
  schedulerName: default-scheduler
  securityContext: {}
  enableServiceLinks: true
  terminationGracePeriodSeconds: 30
  tolerations: [{operator: Exists, effect: NoExecute}]
  resources: {limits: {cpu: 2, memory: 1Gi}, requests: {cpu: 1m, memory: 1Gi}}
  volumes:
  - {name: scratch, emptyDir: {}}
  - {name: host, hostPath: {path: /srv, type: ""}}
  - name: info
    projected: {defaultMode: 420, sources: [downwardAPI: {items: [{path: n1, mode: 256, fieldRef: {apiVersion: v1, fieldPath: metadata.name}}]}]}
  containers:
  - name: app
    image: registry.example:5000/app
    imagePullPolicy: Always
    terminationMessagePath: /dev/termination-log
    terminationMessagePolicy: File
    ports: [{containerPort: 80, hostPort: 80, protocol: TCP}]
    env: [{name: IP, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: status.podIP}}}]
    resources: {limits: {cpu: 1m}, requests: {cpu: 1m}}
    livenessProbe: {httpGet: {port: 80, path: /, scheme: HTTP}, timeoutSeconds: 1, periodSeconds: 10, successThreshold: 1, failureThreshold: 3}
    readinessProbe: {grpc: {port: 81, service: ""}, timeoutSeconds: 1, periodSeconds: 2, successThreshold: 1, failureThreshold: 3}
    lifecycle: {preStop: {httpGet: {port: 80, path: /, scheme: HTTP}}}
`), &want); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(&want, got); diff != "" {
		t.Error(diff)
	}
}

func TestPullPolicyFollowsTheTag(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	for image, want := range map[string]v1.PullPolicy{
		"app": v1.PullAlways, "app:latest": v1.PullAlways, "app:latest" + digest: v1.PullAlways,
		"app:1": v1.PullIfNotPresent, "app" + digest: v1.PullIfNotPresent, "NOT AN IMAGE": v1.PullIfNotPresent,
	} {
		if got := pullPolicy(image); got != want {
			t.Errorf("%s: got %s, want %s", image, got, want)
		}
	}
}

func TestErrorsNameTheLineAndField(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(web, from, to, 1) }
	for _, c := range []struct{ text, want string }{
		{"# nothing\n", "it is empty"},
		{"some notes\n", "line 1"},
		{web + "\targs: []\n", "line 9"},
		{edit("Pod", "Deployment"), "line 2: kind: must be Pod"},
		{edit("v1", "v2"), "line 1: apiVersion"},
		{edit("name: web", "labels: {}"), "line 3: metadata.name: Required"},
		{edit("name: web", "name: ../web"), "line 4: metadata.name"},
		{edit("name: web", "name: web\n  namespace: a/b"), "line 5: metadata.namespace"},
		{edit("name: app", "name: ../app"), "line 7: spec.containers[0].name"},
		{edit("    image: nginx:1\n", ""), "line 7: spec.containers[0].image: Required"},
		{web + "  - {name: app, image: b}\n", "line 9: spec.containers[1].name: Duplicate"},
		{web + "  - name: b\n    resources:\n      limits:\n        memory: 1 GB\n", "line 12: spec.containers[1].resources.limits.memory"},
		{web + "    ports:\n    - containerPort: 1\n    - containerPort: http\n", "line 11: spec.containers[0].ports[1].containerPort"},
		{web + "    resources: {requests: {cpu: 2}, limits: {cpu: 1}}\n", "line 9: spec.containers[0].resources.requests[cpu]"},
		{web + "    resources: {limits: {requests.example.com/gpu: 1}}\n", "must be a standard resource or have a domain prefix"},
		{web + "    livenessProbe: {}\n", "livenessProbe: Required value: must have exactly one handler"},
		{web + "    volumeMounts: [{name: v, mountPath: /v}]\n", "volumeMounts[0].name: Not found"},
		{web + "    volumeMounts: [{name: v, mountPath: /v, subPath: a/../..}]\n  volumes: [name: v]\n", "subPath"},
		{web + "  volumes: [name: ..]\n", "spec.volumes[0].name"},
		{web + "  volumes: [{name: v, downwardAPI: {items: [{path: ../x, fieldRef: {fieldPath: metadata.name}}]}}]\n", "items[0].path"},
		{web + "  securityContext: {seccompProfile: {type: Localhost, localhostProfile: ../x}}\n", "localhostProfile"},
		{web + "  securityContext: {sysctls: [{name: net/../x, value: a}]}\n", "sysctls[0].name"},
		{web + "  hostAliases: [{ip: 10.0.0.1, hostnames: [\"a\\nb\"]}]\n", "hostnames[0]"},
		{web + "  hostnameOverride: A_b\n", "spec.hostnameOverride: Invalid"},
		{web + "  hostnameOverride: " + strings.Repeat("a.", 32) + "a\n", "no more than 64"},
		{web + "  hostnameOverride: a\n  hostNetwork: true\n", "spec.hostnameOverride: Forbidden"},
		{web + "    restartPolicy: Sometimes\n", "containers[0].restartPolicy: Unsupported"},
		{web + "    restartPolicyRules: [{action: Restart, exitCodes: {operator: In}}]\n", "containers[0].restartPolicy: Required"},
		{web + "    restartPolicy: Never\n    restartPolicyRules: [action: Restart]\n", "restartPolicyRules[0].exitCodes: Required"},
		{web + "    restartPolicy: Never\n    restartPolicyRules: [{action: Stop, exitCodes: {operator: In}}]\n", "restartPolicyRules[0].action"},
		{web + "    restartPolicy: Never\n    restartPolicyRules: [{action: Restart, exitCodes: {operator: Is}}]\n", "exitCodes.operator"},
		{web + "  initContainers: [{name: i, image: a, restartPolicy: Never, startupProbe: {grpc: {port: 1}}}]\n", "only with restartPolicy: Always"},
		{web + "    env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: ../p, key: k}}}]\n  volumes: [name: v]\n", "fileKeyRef.path"},
		{web + "    env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: p}}}]\n  volumes: [name: v]\n", "fileKeyRef.key"},
		{web + "    env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: p, key: k}}}]\n  volumes: [{name: v, hostPath: {path: /srv}}]\n", "must name an emptyDir"},
		{web + "  serviceAccount: robot\n", "may not reference serviceaccounts"},
		{web + "  volumes: [{name: v, secret: {secretName: s}}]\n", "may not reference secrets"},
		{web + "    envFrom: [configMapRef: {name: c}]\n", "may not reference configmaps"},
		{web + "---\n" + web, "line 13: metadata.name: pod default/web-node1 is defined twice"},
		{"apiVersion: v1\nkind: PodList\nitems:\n- metadata: {name: a}\n  spec: {}\n", "line 5: items[0].spec.containers"},
	} {
		if _, _, err := parse([]byte(c.text), "node1", podspec.SourceFile); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s\ngot %v\nwant %s", c.text, err, c.want)
		}
	}
}

func TestUnknownFieldsOnlyWarn(t *testing.T) {
	manifests, warnings, err := parse([]byte(web+"    comand: [sh]\n"), "node1", podspec.SourceFile)
	if diff := cmp.Diff([]string{"line 9: spec.containers[0].comand: unknown field"}, warnings); err != nil || len(manifests) != 1 || diff != "" {
		t.Errorf("err %v, %d pods, %s", err, len(manifests), diff)
	}
}

func TestAManifestMayHaveRestartRulesEnvFilesAndAHostnameOverride(t *testing.T) {
	pod := mustParse(t, web+`    restartPolicy: Never
    restartPolicyRules: [{action: Restart, exitCodes: {operator: NotIn, values: [0]}}]
    env: [{name: A, valueFrom: {fileKeyRef: {volumeName: v, path: env, key: K}}}]
  volumes: [name: v]
  hostnameOverride: mail.example.test
`)[0].Pod
	if optional := pod.Spec.Containers[0].Env[0].ValueFrom.FileKeyRef.Optional; optional == nil || *optional {
		t.Errorf("optional is %v, want false", optional)
	}
}
