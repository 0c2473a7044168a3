package takeover

import (
	"encoding/json"
	"io"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/agent/config"
	"keelson/internal/version"
	proxyconfig "keelson/network/proxy/config"
	"keelson/volumes"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestAUnitGivesTheArgumentsOfItsNextStart(t *testing.T) {
	env := filepath.Join(t.TempDir(), "flags.env")
	must(t, write(env, "\ufeff# KUBEADM=--no\r\nKUBEADM=\"--node-ip=192.0.2.1 \\\r\n  --v=2\"\r\nNAME = a b \r\n"))
	u, err := parseUnit(`# /usr/lib/systemd/system/kubelet.service
[Unit]
Environment=CONFIG=--wrong-section
[Service]
ExecStart=/usr/bin/kubelet --replaced

# /usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf
[Service]
Environment="CONFIG=--config=/c --kubeconfig=/k" KUBEADM=--overridden
EnvironmentFile=` + env + `
EnvironmentFile=-` + env + `.absent
ExecStart=
ExecStart=/usr/bin/kubelet $CONFIG \
# a comment
  $KUBEADM $UNSET --name=${NAME} '--quoted=x $$y'

# ` + dropInFile + `
[Service]
ExecStart=
ExecStart=/usr/bin/keelson
`)
	must(t, err)
	args, err := u.args()
	must(t, err)
	if want := []string{"--config=/c", "--kubeconfig=/k", "--node-ip=192.0.2.1", "--v=2", "--name=a b", "--quoted=x $y"}; !slices.Equal(args, want) {
		t.Errorf("got %q, want %q", args, want)
	}
	if text := u.dropIn("/usr/bin/keelson", "/spare", "--more"); !strings.Contains(text, "ExecStart=/usr/bin/keelson $CONFIG  $KUBEADM $UNSET --name=${NAME} '--quoted=x $$y' --more\n") {
		t.Errorf("the variables are not kept:\n%s", text)
	}
	for _, start := range []string{"", "/opt/start-kubelet.sh --root-dir=/var/lib/kubelet", "/usr/bin/wrap ${BIN}/kubelet", "@/usr/bin/kubelet name"} {
		if _, err := parseUnit("[Service]\nExecStart=" + start); err == nil {
			t.Errorf("ExecStart=%s was taken for a kubelet", start)
		}
	}
}

func TestEveryTermOfAnAffinityComesToAvoidTheLabel(t *testing.T) {
	zone := v1.NodeSelectorTerm{MatchExpressions: []v1.NodeSelectorRequirement{{Key: "zone", Operator: v1.NodeSelectorOpExists}}}
	zoned := &v1.Affinity{NodeAffinity: &v1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &v1.NodeSelector{NodeSelectorTerms: []v1.NodeSelectorTerm{zone, zone}}}}
	for terms, affinity := range map[int]*v1.Affinity{1: nil, 2: zoned} {
		patch := avoidancePatch(affinity)
		var patched struct {
			Spec struct{ Template v1.PodTemplateSpec }
		}
		must(t, json.Unmarshal([]byte(patch), &patched))
		if strings.Count(patch, proxyLabel) != terms || strings.Count(patch, "zone") != 2*(terms-1) {
			t.Errorf("for %d terms, got %s", terms, patch)
		}
		if again := avoidancePatch(patched.Spec.Template.Spec.Affinity); again != "" {
			t.Errorf("a second patch: %s", again)
		}
	}
}

func TestKubeProxysConfigurationIsCopiedWithoutItsCredentials(t *testing.T) {
	root := t.TempDir()
	must(t, write(root+"/pods/id/volumes/kubernetes.io~configmap/settings/config.conf",
		"{kind: KubeProxyConfiguration, apiVersion: kubeproxy.config.k8s.io/v1alpha1, mode: nftables, clusterCIDR: 10.9.0.0/16, clientConnection: {kubeconfig: /in/the/pod}}"))
	for _, flags := range []string{"--config=/etc/proxy/config.conf", "--config /etc/proxy/config.conf", "--proxy-mode=nftables --cluster-cidr=10.9.0.0/16 --kubeconfig=/in/the/pod"} {
		pod := &v1.Pod{Spec: v1.PodSpec{
			Volumes: []v1.Volume{{Name: "settings", VolumeSource: v1.VolumeSource{ConfigMap: &v1.ConfigMapVolumeSource{}}}},
			Containers: []v1.Container{{
				Command: []string{"/bin/kube-proxy", "--hostname-override=$(NODE_NAME)"}, Args: strings.Fields(flags),
				VolumeMounts: []v1.VolumeMount{{Name: "settings", MountPath: "/etc/proxy"}},
			}},
		}}
		pod.UID = "id"
		cfg, err := configOf(t.Context(), pod, root, nil)
		must(t, err)
		text, err := proxyText(cfg, originOf(cfg))
		must(t, err)
		must(t, write(root+"/copy", text))
		copied, err := proxyconfig.Load(root + "/copy")
		must(t, err)
		if copied.Mode != "nftables" || copied.Kubeconfig+copied.HostnameOverride != "" || len(copied.Warnings) > 0 || !strings.Contains(text, "10.9.0.0/16") {
			t.Errorf("%s: warnings %q for:\n%s", flags, copied.Warnings, text)
		}
	}
}

func TestAVolumeOfALackingKindIsNamed(t *testing.T) {
	for _, test := range []struct {
		source v1.VolumeSource
		want   string
	}{
		{v1.VolumeSource{EmptyDir: &v1.EmptyDirVolumeSource{}}, ""},
		{v1.VolumeSource{AWSElasticBlockStore: &v1.AWSElasticBlockStoreVolumeSource{VolumeID: "vol-1"}}, ""},
		{v1.VolumeSource{ISCSI: &v1.ISCSIVolumeSource{}}, "iscsi"},
	} {
		if got, err := volumes.UnsupportedKind(&v1.Volume{VolumeSource: test.source}, "default"); got != test.want || err != nil {
			t.Errorf("got %q, %v; want %q", got, err, test.want)
		}
	}
}

func TestAFieldOfAProjectedSourceThatKeelsonLacksIsNamedOnce(t *testing.T) {
	bundle := &v1.ProjectedVolumeSource{Sources: []v1.VolumeProjection{{ClusterTrustBundle: &v1.ClusterTrustBundleProjection{User: new(int64(1000))}}}}
	s := &survey{cfg: &config.Config{}, node: &v1.Node{}, pods: []v1.Pod{{Spec: v1.PodSpec{Volumes: []v1.Volume{{VolumeSource: v1.VolumeSource{Projected: bundle}}}}}}}
	s.checkPods(t.Context(), nil)
	if len(s.Findings) != 1 || s.Findings[0].Level != fail || !strings.Contains(s.Findings[0].Message, "clusterTrustBundle.user") {
		t.Errorf("got %+v", s.Findings)
	}
}

func TestEachKindThatTheDoctorCallsLackingIsOneThatCannotBeMounted(t *testing.T) {
	lacking := 0
	for field := range reflect.TypeFor[v1.VolumeSource]().Fields() {
		volume := v1.Volume{Name: "v"}
		reflect.ValueOf(&volume.VolumeSource).Elem().FieldByIndex(field.Index).Set(reflect.New(field.Type.Elem()))
		if volume.PersistentVolumeClaim != nil || volume.Ephemeral != nil {
			continue // their kind is the PersistentVolume's
		}
		kind, _ := volumes.UnsupportedKind(&volume, "default") // an empty source of a migrated kind is an error
		if kind == "" {
			continue
		}
		lacking++
		pod := &v1.Pod{Spec: v1.PodSpec{Volumes: []v1.Volume{volume}, Containers: []v1.Container{{VolumeMounts: []v1.VolumeMount{{Name: "v"}}}}}}
		pod.UID = "id"
		if _, err := volumes.New(volumes.Options{RootDir: t.TempDir()}).Sync(t.Context(), pod); err == nil || !strings.Contains(err.Error(), "does not support "+kind) {
			t.Errorf("mounting %s gave %v", kind, err)
		}
	}
	if lacking == 0 {
		t.Error("no kind is lacking")
	}
}

func TestVersionsThatMakeASwitchUnsafeAreNamed(t *testing.T) {
	for _, test := range []struct {
		agent, server string
		want          level
	}{
		{"v1.34.0", "v1.34.3", pass},
		{"v1.37.2+keelson.0.1.0", "v1.37.2-eks-1a2b3c", pass},
		{"v1.34.3", "v1.37.2", warn},
		{"v1.37.0", "v1.38.0", pass},
		{"v1.31.9", "v1.34.3", warn},
		{"v1.36.1", "v1.36.1", pass},
		{"v1.30.14", "v1.34.3", fail},
		{"v1.34.3", "v1.33.5", fail},
		{"v1.37.2", "v1.41.0", fail},
	} {
		r := report{Safe: true}
		server, err := version.Parse(test.server)
		must(t, err)
		must(t, r.compareVersions(test.agent, server, version.Under(server, 0).Release))
		if len(r.Findings) != 1 || r.Findings[0].Level != test.want || r.Safe == (test.want == fail) {
			t.Errorf("%s under %s: got %+v, want one finding of level %s", test.agent, test.server, r, test.want)
		}
	}
}

func TestASwitchThatWouldChangeCalicoIsStopped(t *testing.T) {
	for _, test := range []struct {
		calico
		from, to, remedy string
	}{
		{calico{"", true}, "nftables", "nftables", `"nftablesMode":"Enabled"`},
		{calico{"Auto", true}, "nftables", "iptables", `"nftablesMode":"Enabled"`},
		{calico{"", false}, "nftables", "ebpf", `"nftablesMode":"Disabled"`},
		{calico{"Enabled", true}, "nftables", "ebpf", ""},
		{calico{"Auto", false}, "iptables", "nftables", ""},
		{calico{}, "ipvs", "ipvs", ""},
		{calico{}, "ipvs", "ebpf", "keep mode ipvs"},
		{calico{"Disabled", false}, "iptables", "ipvs", "keep mode iptables"},
	} {
		r := report{Safe: true}
		if r.reportCalico(test.calico, test.from, test.to); r.Safe != (test.remedy == "") || !strings.Contains(r.Findings[0].Remedy, test.remedy) {
			t.Errorf("%+v: got %+v", test, r)
		}
	}
}

func TestAReportIsAlignedAndHarmlessToTerminals(t *testing.T) {
	r := report{Safe: true}
	r.pass("cni", "sound")
	r.add(fail, "config", "bad\x1b[2J", "mend it")
	var out strings.Builder
	must(t, r.write(&out, "text"))
	if want := "ok    cni     sound\nfail  config  \"bad\\x1b[2J\"\n              remedy: mend it\n"; out.String() != want || r.Safe {
		t.Errorf("safe is %t, and it printed\n%s", r.Safe, &out)
	}
}

func TestBadFlagsAreRefusedByName(t *testing.T) {
	for line, want := range map[string]string{
		"doctor -o yaml": "--output", "doctor extra": "extra", "install -- --v=2": "--v=2", "install --timeout=0s": "--timeout",
		"install --no-proxy --proxy-mode=auto": "exclude", "uninstall --force": "--force",
	} {
		words := strings.Fields(line)
		if _, done, err := parse(words[0], words[1:], io.Discard); !done || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v", line, err)
		}
	}
}

func TestAnEnvFileOfStock134IsNotTakenOver(t *testing.T) {
	pod := &v1.Pod{Spec: v1.PodSpec{Containers: []v1.Container{{Env: []v1.EnvVar{{Name: "PLAIN"}}}}}}
	if readsUnquotedEnvFile(pod, "v1.34.3") {
		t.Error("a pod without a fileKeyRef was named")
	}
	pod.Spec.Containers[0].Env[0].ValueFrom = &v1.EnvVarSource{FileKeyRef: &v1.FileKeySelector{}}
	for agent, want := range map[string]bool{"v1.34.3": true, "v1.34.3+keelson.0.1.0": false, "v1.35.4": false} {
		if got := readsUnquotedEnvFile(pod, agent); got != want {
			t.Errorf("under %s: got %t", agent, got)
		}
	}
}
