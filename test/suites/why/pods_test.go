package why

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

func TestPodsThatCannotStart(t *testing.T) {
	t.Parallel()
	const mounts = "containers: [{APP, volumeMounts: [{name: data, mountPath: /data}]}], "
	absent, refused := "busybox:1.99: not found", "401"
	if cluster.Runtime == lab.CRIO {
		absent, refused = "manifest unknown", "reading manifest"
	}
	for name, c := range map[string]struct {
		objects, spec string
		phrases       []string
	}{
		"wrong tag": {"", "containers: [{name: app, image: 'registry.lab/library/busybox:1.99'}]", []string{"cannot pull", absent, "name and tag"}},
		"refused credentials": {
			`{apiVersion: v1, kind: Secret, metadata: {name: login}, type: kubernetes.io/dockerconfigjson,
			  stringData: {.dockerconfigjson: '{"auths": {"registry.lab": {"username": "lab", "password": "mistaken"}}}'}}`,
			"imagePullSecrets: [name: login], containers: [{name: app, image: '" + lab.Private + "'}]", []string{"cannot pull", refused, "refused the credentials"}},
		"missing Secret": {"", mounts + "volumes: [{name: data, secret: {secretName: db}}]", []string{"cannot mount", `secret "db" not found`, "create it"}},
		"missing key": {"{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {color: red}}",
			"containers: [{APP, env: [{name: C, valueFrom: {configMapKeyRef: {name: settings, key: colour}}}]}]", []string{"cannot start container app", "colour", "add the key"}},
		"missing host path": {"", mounts + "volumes: [{name: data, hostPath: {path: /mnt/absent, type: Directory}}]", []string{"/mnt/absent", "create the path"}},
		"absent CSI driver": {"{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: absent.example.com}, spec: {attachRequired: false, volumeLifecycleModes: [Ephemeral]}}",
			mounts + "volumes: [{name: data, csi: {driver: absent.example.com}}]", []string{"mount its volumes", "absent.example.com", "node plugin"}},
		"unknown runtime handler": {"{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: sandboxed}, handler: absent}",
			"runtimeClassName: sandboxed, containers: [{APP}]", []string{"absent", "add that handler"}},
		"root is forbidden": {"", "securityContext: {runAsNonRoot: true}, containers: [{APP}]", []string{"runAsNonRoot", "runAsUser"}},
		"bad command":       {"", "containers: [{name: app, image: IMAGE, command: [serve]}]", []string{`"serve": executable file not found`, "correct the container's command"}},
		"OOM kill": {"", "containers: [{name: app, image: IMAGE, command: [dd, if=/dev/zero, of=/dev/null, bs=200M], resources: {limits: {memory: 32Mi}}}]",
			[]string{"killed for lack of memory", "limit of 32Mi"}},
		"crash": {"", `containers: [{name: app, image: IMAGE, command: [sh, -c, "exit 139"]}]`, []string{"SIGSEGV"}},
		"failing init container": {"", `initContainers: [{name: migrate, image: IMAGE, command: [sh, -c, "echo no such table; exit 3"]}], containers: [{APP}]`,
			[]string{"init container migrate exited with code 3"}},
		"init container that waits": {"", `initContainers: [{name: wait, image: IMAGE, command: [sh, -c, "echo waiting for db; sleep 999"]}], containers: [{APP}]`,
			[]string{"init container wait has run for", "waiting for db"}},
		"readiness probe on the wrong port": {"", "containers: [{APP, ports: [containerPort: 8080], readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}}]",
			[]string{"fails its readiness probe", ":80: connect: connection refused", "declares 8080"}},
		"liveness probe on the wrong port": {"", "containers: [{APP, livenessProbe: {tcpSocket: {port: 80}, periodSeconds: 1, failureThreshold: 1}}]",
			[]string{"the node stopped container app", "failed liveness probe", "connection refused"}},
		"closed readiness gate": {"", "readinessGates: [conditionType: example.com/registered], containers: [{APP}]", []string{"readiness gate", "example.com/registered"}},
		"too large":             {"", "containers: [{APP, resources: {requests: {cpu: 9999}}}]", []string{"refused", "enough resource: cpu"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallel(t)
			if c.objects != "" {
				f.apply(strings.ReplaceAll(c.objects, "\t", " "))
			}
			f.pod(node1, c.spec)
			f.says(node1, "web", c.phrases...)
		})
	}
}

func TestAStalledPullShowsItsBytesEverywhere(t *testing.T) {
	f := parallel(t)
	f.pod(node1, "containers: [{name: app, image: '"+f.StalledImage()+"'}]")

	if cluster.Runtime == lab.CRIO { // it does not tell how far a pull has come
		f.says(node1, "web", "to pull image", "stalled")
		f.AwaitEvent("web", "PullProgress", "Still pulling")
		return
	}
	f.says(node1, "web", "to pull image", " MiB (", "nothing for", "stalled")
	f.AwaitEvent("web", "PullProgress", "%)")
	f.Eventually("the waiting message to have the figures", func() error {
		message := labtest.StatusOf(f.Get("web"), "app").State.Waiting.Message
		return labtest.Want(strings.Contains(message, "%)"), "it is %q", message)
	})
}

func TestAHungMount(t *testing.T) {
	f := parallel(t)
	// Nobody reads the FUSE device, so every call on the folder hangs until the daemon ends.
	f.Must(node1.StartDaemon(f.Ctx, "dead-mount", "sh", "-c",
		"mkdir -p /mnt/dead && exec 3<>/dev/fuse && mount -i -c -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead /mnt/dead && exec sleep 999"))
	f.Cleanup(func() { f.Must(node1.StopDaemon(f.Ctx, "dead-mount", syscall.SIGKILL)) })
	f.On(node1, "until grep -q /mnt/dead /proc/mounts; do sleep 0.1; done")
	f.pod(node1, "containers: [{APP, volumeMounts: [{name: data, mountPath: /data}]}], volumes: [{name: data, hostPath: {path: /mnt/dead, type: Directory}}]")
	f.says(node1, "web", "to mount its volumes", "volume data", "does not answer")
}

func TestANetworkThatWasTamperedWith(t *testing.T) {
	f := parallel(t)
	f.pod(node1, "containers: [{APP}]")
	pod := f.Await("web", "is Ready", labtest.IsReady)
	if text := f.says(node1, "web", "is Ready; nothing is in its way"); !strings.Contains(text, "network check") {
		t.Error("the network was not checked")
	}
	f.On(node1, fmt.Sprintf("nsenter -t %d -n ip address flush dev eth0", f.SandboxPID(node1, pod)))
	f.says(node1, "web", "its network is not as the CNI plugins made it")
}

func TestAHostPortThatIsTaken(t *testing.T) {
	f := parallel(t)
	const spec = "containers: [{APP, ports: [{containerPort: 80, hostPort: 8642}]}]"
	f.namedPod("holder", node1, spec)
	f.Await("holder", "is Ready", labtest.IsReady)
	f.pod(node1, spec)
	f.says(node1, "web", "refused", "8642/TCP is taken", "has that host port")
}

func TestPodsThatWillNotGo(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ spec, phrase string }{
		"hung preStop":    {"containers: [{APP, lifecycle: {preStop: {exec: {command: [sleep, '999']}}}}]", "to finish the preStop hook of container app"},
		"ignores SIGTERM": {"containers: [{name: app, image: IMAGE, command: [sleep, '999']}]", "was sent SIGTERM and still runs"},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallel(t)
			f.pod(node1, c.spec)
			f.Await("web", "is Ready", labtest.IsReady)
			f.Delete("web", 600)
			f.says(node1, "web", "Terminating", c.phrase)
		})
	}
}

func TestAPodCannotShowItsSecretsOrControlTheTerminal(t *testing.T) {
	f := parallel(t)
	const password = "correct-horse-battery"
	f.apply(fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {PASSWORD: %s}}", password))
	f.pod(node1, `containers: [{name: app, image: IMAGE, envFrom: [secretRef: {name: db}],
  command: [sh, -c, 'printf "login as $PASSWORD \033[2Jfailed\n" | tee /dev/termination-log; exit 1']}]`)
	text := f.says(node1, "web", "exited with code 1")
	if !strings.Contains(text, `| login as [secret] \x1b[2Jfailed`) || strings.Contains(text, password) || strings.Contains(text, "\x1b") {
		t.Errorf("the output is %q", text)
	}
}
