package cluster

import (
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/labtest"
)

// podGates make an API server of 1.34 accept the fields that these tests set.
const podGates = "ContainerRestartRules=true,EnvFiles=true,HostnameOverride=true"

// createGated creates a pod, and checks that the API server has kept a field of it.
func (f *fixture) createGated(pod *v1.Pod, field string) *v1.Pod {
	f.Helper()
	pod = f.Create(pod)
	if !f.stores(pod, field) {
		f.Fatalf("the API server dropped %s: start the lab with -gates=%s", field, podGates)
	}
	return pod
}

// withPolicy gives a container a restart policy, and a rule to restart it after any of the codes.
func withPolicy(c v1.Container, policy v1.ContainerRestartPolicy, codes ...int32) v1.Container {
	if c.RestartPolicy = &policy; len(codes) > 0 {
		c.RestartPolicyRules = []v1.ContainerRestartRule{{
			Action:    v1.ContainerRestartRuleActionRestart,
			ExitCodes: &v1.ContainerRestartRuleOnExitCodes{Operator: v1.ContainerRestartRuleOnExitCodesOpIn, Values: codes},
		}}
	}
	return c
}

// firstExits42 is a script that notes its name, and exits with 42 in its first run.
func firstExits42(name string) string {
	return note(name) + "[ -e /board/" + name + ".ran ] || { touch /board/" + name + ".ran; exit 42; }; "
}

func TestRulesRestartContainersOfAPodThatNeverRestarts(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := b.pod("ruled", withPolicy(labtest.Shell("app", firstExits42("app")+"exit 7"), v1.ContainerRestartPolicyNever, 42))
	pod.Spec.InitContainers = withSharedDir(withPolicy(labtest.Shell("init", firstExits42("init")+onCue("go")), v1.ContainerRestartPolicyNever, 42))
	pod.Spec.RestartPolicy = v1.RestartPolicyNever
	f.createGated(pod, "restartPolicyRules")
	f.Await(pod.Name, "shows the second run of its init container", func(p *v1.Pod) bool {
		status := labtest.StatusOf(p, "init")
		return p.Status.Phase == v1.PodPending && status.RestartCount == 1 && status.State.Running != nil
	})

	b.cue("go")
	app := labtest.StatusOf(f.AwaitEnd(pod.Name, v1.PodFailed), "app")
	if app.RestartCount != 1 || app.State.Terminated == nil || app.State.Terminated.ExitCode != 7 {
		t.Errorf("the app's status is %+v, want exit code 7 after one restart", app)
	}
	f.Must(b.journalIs("init", "init", "app", "app")())
}

func TestContainersThatNeverRestartEndAPodThatAlwaysDoes(t *testing.T) {
	f := parallel(t)
	done := labtest.NewPod("done", node1, withPolicy(labtest.Shell("app", "true"), v1.ContainerRestartPolicyOnFailure))
	broken := labtest.NewPod("broken", node1, labtest.Shell("app", labtest.Idle))
	broken.Spec.InitContainers = []v1.Container{withPolicy(labtest.Shell("init", "exit 1"), v1.ContainerRestartPolicyNever)}
	f.Create(done)
	f.Create(broken)
	f.AwaitEnd(done.Name, v1.PodSucceeded)
	f.AwaitEnd(broken.Name, v1.PodFailed)
}

func TestNewSandboxLeavesOutAContainerThatNeverRestarts(t *testing.T) {
	f := parallel(t)
	b := f.sharedDir(node1)
	pod := f.Start(b.pod("mixed", withPolicy(labtest.Shell("once", note("once")+labtest.Idle), v1.ContainerRestartPolicyNever), labtest.Shell("app", labtest.Idle)))
	b.awaitNotes("once")

	f.Signal(node1, "KILL", f.SandboxPID(node1, pod))
	pod = f.Await(pod.Name, "runs its app again", func(p *v1.Pod) bool {
		app := labtest.StatusOf(p, "app")
		return app.RestartCount == 1 && app.State.Running != nil
	})
	if once := labtest.StatusOf(pod, "once"); once.State.Terminated == nil || once.RestartCount != 0 || pod.Status.Phase != v1.PodRunning {
		t.Errorf("the pod is %s, with %+v", pod.Status.Phase, once)
	}
	f.Must(b.journalIs("once")())
}

// envFilePod returns a pod whose init container runs a script in an emptyDir. Its app's variable A is key K of the file env there.
func envFilePod(name, script string, app v1.Container) *v1.Pod {
	app.Env = []v1.EnvVar{{Name: "A", ValueFrom: &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{VolumeName: "v", Path: "env", Key: "K"}}}}
	pod := labtest.NewPod(name, node1, app)
	pod.Spec.Volumes = []v1.Volume{{Name: "v", VolumeSource: v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}}}
	pod.Spec.InitContainers = []v1.Container{labtest.Shell("init", "cd /v && "+script)}
	pod.Spec.InitContainers[0].VolumeMounts = []v1.VolumeMount{{Name: "v", MountPath: "/v"}}
	return pod
}

func TestEachInstanceReadsItsEnvFile(t *testing.T) {
	f := parallel(t)
	app := labtest.Shell("app", `if [ "$A" = 'first $B' ]; then echo "K='second'" >/v/env; exit 1; fi; `+labtest.Idle)
	app.VolumeMounts = []v1.VolumeMount{{Name: "v", MountPath: "/v"}}
	pod := f.createGated(envFilePod("reader", `echo "K='first \$B' # a comment" >env`, app), "fileKeyRef")
	f.Await(pod.Name, "runs again", labtest.Restarted("app", 1))
	f.Eventually("the second run to have the second value", f.Prints(pod, `echo "$A"`, "second"))
}

func TestEnvFileThatCannotBeUsedKeepsItsContainerWaiting(t *testing.T) {
	f := parallel(t)
	cases := []struct{ name, script, cause string }{
		{"no-file", "true", "no such file"},
		{"no-key", `echo "L='hidden'" >env`, "not found in file"},
		{"unquoted", "echo K=hidden >env", "single quotes"},
		{"link", "ln -s ../other env", "outside the volume"},
		{"pipe", "mkfifo env", "not a regular file"},
		{"large", "dd if=/dev/zero of=env bs=1024 count=1025", "larger than the limit"},
	}
	for _, c := range cases {
		f.createGated(envFilePod(c.name, c.script, labtest.Shell("app", labtest.Idle)), "fileKeyRef")
	}
	for _, c := range cases {
		message := f.AwaitWaiting(c.name, "app", "CreateContainerConfigError").State.Waiting.Message
		if !strings.Contains(message, c.cause) || !strings.Contains(message, `key "K"`) || !strings.Contains(message, `file "env"`) || strings.Contains(message, "hidden") {
			t.Errorf("pod %s waits with %q, want %q", c.name, message, c.cause)
		}
	}
}

func TestHostnameOverrideNamesThePod(t *testing.T) {
	f := parallel(t)
	const name = "mail.example.test"
	pod := f.createGated(f.newerPod("renamed", "{hostname: other, subdomain: sub, hostnameOverride: "+name+"}", ""), "hostnameOverride")
	pod = f.Await(pod.Name, "is Ready", labtest.IsReady)
	f.Eventually("the pod to have its name", f.Prints(pod, `uname -n; echo "$HOSTNAME"; tail -n 1 /etc/hosts`, name+"\n"+name+"\n"+pod.Status.PodIP+"\t"+name))
}
