package takeover

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	v1 "k8s.io/api/core/v1"
)

func TestTheDropInKeepsAUnitsWrapper(t *testing.T) {
	folder := t.TempDir() + "/kubelet"
	must(t, os.Mkdir(folder, 0o700))
	for start, want := range map[string]string{
		`-"/opt/bin/kubelet" --a="${A}" $B`:                               `/k --a="${A}" $B --more`,
		"/usr/local/bin/kubenswrapper /opt/bin/kubelet --a=${A} $B":       "/usr/local/bin/kubenswrapper /k --a=${A} $B --more",
		"/wrap -t kubelet -C " + folder + " '/opt/bin/kubelet' --a=1 $B":  "/wrap -t kubelet -C " + folder + " /k --a=1 $B --more",
		"/usr/bin/env C=d kubelet --a=1 --b 2":                            "/usr/bin/env C=d /k --a=1 --b 2 --more",
		`/bin/sh -c 'sync; exec /opt/bin/kubelet --a=$$A $B >>/log 2>&1'`: `/bin/sh -c 'sync; exec /k --more --a=$$A $B >>/log 2>&1'`,
	} {
		u, err := parseUnit("[Service]\nEnvironment=A=1 \"B=--b 2\"\nExecStart=" + start)
		must(t, err)
		if args, err := u.args(); err != nil || !slices.Equal(args, []string{"--a=1", "--b", "2"}) {
			t.Errorf("%s: got %q, %v", start, args, err)
		}
		if text := u.dropIn("/k", "/spare", "--more"); !strings.Contains(text, "\nExecStart="+want+"\n") {
			t.Errorf("want ExecStart=%s in:\n%s", want, text)
		}
	}
}

func TestAFlagWithSpacesSurvivesAnEnvironmentFile(t *testing.T) {
	file := t.TempDir() + "/kubelet"
	must(t, write(file, `OPTS="--v=2 \"--pod-sysctls=a=1 2\" --b='3 4'"`+"\n"))
	u, err := parseUnit("[Service]\nEnvironmentFile=" + file + "\nExecStart=/opt/bin/kubelet $OPTS")
	must(t, err)
	if args, err := u.args(); err != nil || !slices.Equal(args, []string{"--v=2", "--pod-sysctls=a=1 2", "--b=3 4"}) {
		t.Errorf("got %q, %v", args, err)
	}
}

func TestAUnitWithAWrapperIsSwitchedOnlyIfTheWrapperExecs(t *testing.T) {
	f := newFakeSystemd(t)
	f.unit = strings.Replace(f.unit, "ExecStart=", "ExecStart=/bin/wrap ", 1)
	must(t, f.restart(t.Context()))
	s := &survey{report: report{Safe: true}, host: f.host}
	if s.findKubelet(t.Context()); s.Safe || s.Findings[0].Remedy != wrapperRemedy {
		t.Errorf("with the wrapper as the main process: %+v", s.Findings)
	}

	f.onRestart = func() {
		file := f.proc + "/" + strconv.Itoa(f.pid) + "/cmdline"
		line, err := os.ReadFile(file)
		rest, wrapped := strings.CutPrefix(string(line), "/bin/wrap\x00")
		if err = errors.Join(err, write(file, rest+"--v=3\x00")); err != nil || !wrapped {
			t.Errorf("the unit ran %q: %v", line, err)
		}
	}
	must(t, f.restart(t.Context()))
	synctest.Test(t, func(t *testing.T) {
		must(t, errors.Join(f.install(t.Context(), false), f.install(t.Context(), false)))
		f.expect("keelson", 4)
		must(t, f.uninstall(false))
		f.expect("kubelet", 5)
	})
}

func TestANodeWithNoUsableUnitIsToldWhatToDo(t *testing.T) {
	for _, test := range []struct {
		flag string
		err  error
		want string
	}{
		{"--kubeconfig=/var/lib/rancher/rke2/agent/kubelet.kubeconfig", os.ErrNotExist, "kubelet-path: /opt/keelson"},
		{"--kubeconfig=/etc/kubernetes/kubeconfig-kubelet", os.ErrNotExist, "machine.kubelet.image"},
		{"--v=2", errNoKubeletInUnit, `exec "$@"`},
		{"--v=2", os.ErrNotExist, "start keelson in place of the kubelet"},
	} {
		if got := manualSwitch("/opt/keelson", []string{test.flag}, test.err); !strings.Contains(got, test.want) {
			t.Errorf("%s, %v: got %s", test.flag, test.err, got)
		}
	}
}

func TestTheVariablesInKubeProxysArgumentsAreReplaced(t *testing.T) {
	node := &v1.Node{Status: v1.NodeStatus{Addresses: []v1.NodeAddress{{Type: v1.NodeInternalIP, Address: "192.0.2.7"}}}}
	env := []v1.EnvVar{
		{Name: "HOST_IP", ValueFrom: &v1.EnvVarSource{FieldRef: &v1.ObjectFieldSelector{FieldPath: "status.hostIP"}}},
		{Name: "METRICS", Value: "$(HOST_IP):9"},
	}
	for _, test := range []struct {
		command []string
		refusal string
	}{
		{[]string{"kube-proxy", "--metrics-bind-address=$(HOST_IP):9"}, ""},
		{[]string{"/go-runner", "--also-stdout", "kube-proxy", "--metrics-bind-address", "$(METRICS)", "--hostname-override", "$(UNSET)"}, ""},
		{[]string{"sh", "-c", "exec kube-proxy --metrics-bind-address=${METRICS} 2>&1"}, ""},
		{[]string{"kube-proxy", "--pod-interface-name-prefix=$(UNSET)"}, "$(UNSET)"},
		{[]string{"sh", "-c", "P=eth; kube-proxy --pod-interface-name-prefix=$P"}, "$P"},
		{[]string{"sh", "-c", "kube-proxy --hostname-override=$(hostname | tr A-Z a-z) --proxy-mode=ipvs"}, "cannot be told"},
	} {
		pod := placedOn(node, &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Command: test.command, Env: env}}}})
		switch cfg, err := configOf(t.Context(), pod, "", nil); {
		case test.refusal != "":
			if err == nil || !strings.Contains(err.Error(), test.refusal) {
				t.Errorf("%q: got %v", test.command, err)
			}
		case err != nil || cfg.MetricsAddress.String() != "192.0.2.7:9":
			t.Errorf("%q: got %+v, %v", test.command, cfg, err)
		}
	}
}

func TestKubeProxysManifestIsHiddenAndRestored(t *testing.T) {
	dir := t.TempDir()
	const manifest = "{kind: Pod, metadata: {name: p, namespace: kube-system}, spec: {containers: [{name: c, command: [kube-proxy]}]}}"
	for name, text := range map[string]string{
		"proxy.yaml": manifest, ".old.yaml": manifest, "broken.yaml": "{",
		"etcd.yaml": strings.Replace(manifest, "kube-proxy", "etcd", 1), "user.yaml": strings.Replace(manifest, "kube-system", "default", 1),
	} {
		must(t, write(dir+"/"+name, text))
	}
	path, hiddenPath := dir+"/proxy.yaml", dir+"/.proxy.yaml.keelson"
	find := func(hidden bool) *proxyManifest {
		t.Helper()
		m, err := findProxyManifest(dir)
		if err != nil || m == nil || m.path != path || m.hidden != hidden || exists(path) == hidden {
			t.Fatalf("got %+v, %v; want hidden: %t", m, err, hidden)
		}
		return m
	}
	for _, rewritten := range []bool{false, true} {
		must(t, find(false).hideStep(filepath.Join(t.TempDir(), "link")).do(t.Context()))
		want := manifest
		if find(true); rewritten {
			want += " # newer"
			must(t, write(path, want))
		}
		must(t, runSteps(t.Context(), io.Discard, false, find(!rewritten).restoreSteps()))
		if got, err := os.ReadFile(path); err != nil || string(got) != want || exists(hiddenPath) {
			t.Errorf("after the restore: %q, %v", got, err)
		}
	}
	must(t, write(dir+"/second.yaml", manifest))
	if _, err := findProxyManifest(dir); err == nil || !strings.Contains(err.Error(), "second.yaml") {
		t.Errorf("with two manifests: %v", err)
	}
}

func TestOnlyOneExecutableIsTakenForTheKubelet(t *testing.T) {
	settings, program, other := filepath.Join(t.TempDir(), "kubelet"), filepath.Join(t.TempDir(), "kubelet"), filepath.Join(t.TempDir(), "kubelet")
	for path, mode := range map[string]os.FileMode{settings: 0o644, program: 0o755, other: 0o755} {
		if err := os.WriteFile(path, nil, mode); err != nil {
			t.Fatal(err)
		}
	}
	for script, want := range map[string]string{
		". " + settings + "; exec " + program:               program,
		"exec " + program + " --root-dir /absent/kubelet":   program,
		"cp " + other + " " + program + "; exec " + program: "",
	} {
		start := "/bin/sh -c '" + script + "'"
		if from, to := locateKubelet(start); start[from:to] != want {
			t.Errorf("%s: got %q, want %q", start, start[from:to], want)
		}
	}
}
