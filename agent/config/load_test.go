package config

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

const header = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"

func write(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func load(t *testing.T, args ...string) (*Config, string) {
	t.Helper()
	c, warnings, err := Load(append([]string{"--hostname-override=Node-1"}, args...))
	if err != nil {
		t.Fatal(err)
	}
	return c, strings.Join(warnings, "\n")
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestEveryStockFlagParsesAndSetsItsField(t *testing.T) {
	data, err := os.ReadFile("testdata/stock-flags.txt")
	if err != nil {
		t.Fatal(err)
	}
	for _, arg := range strings.Fields(string(data)) {
		c, l := Default(), &loader{origins: map[string]string{}}
		if err := l.parseFlags(c, []string{arg}); err != nil {
			t.Errorf("%s: %v", arg, err)
		}
		for field := range l.origins {
			// A flag may repeat the default, so a second value is tried.
			other := Default()
			name, _, _ := strings.Cut(arg, "=")
			_ = l.parseFlags(other, []string{name + "=" + map[bool]string{true: "false", false: "192.0.2.1"}[name == arg]})
			if lookup(t, c, field) == lookup(t, Default(), field) && lookup(t, other, field) == lookup(t, Default(), field) {
				t.Errorf("%s leaves %s as it was", arg, field)
			}
		}
	}
}

// lookup returns the JSON of the field with a dotted path.
func lookup(t *testing.T, c *Config, field string) string {
	t.Helper()
	value, err := json.Marshal(c.KubeletConfiguration)
	if err != nil {
		t.Fatal(err)
	}
	for name := range strings.SplitSeq(field, ".") {
		var fields map[string]json.RawMessage
		if json.Unmarshal(value, &fields) != nil {
			return ""
		}
		value = fields[name]
	}
	return string(value)
}

func TestKindsSettingsStartAndItsZerosMeanDefaults(t *testing.T) {
	c, warnings := load(t, "--config=testdata/kind.yaml", "--node-labels=", "--node-ip=172.18.0.2,fc00::2",
		"--bootstrap-kubeconfig=/absent", "--kubeconfig="+write(t, t.TempDir(), "kubelet.conf", ""),
		"--pod-infra-container-image=pause", "--runtime-cgroups=/system.slice/containerd.service")
	equal(t, "name", c.NodeName, "node-1")
	equal(t, "report frequency", c.NodeStatusReportFrequency.Duration, 5*time.Minute)
	equal(t, "endpoint", c.ContainerRuntimeEndpoint, "unix:///run/containerd/containerd.sock")
	equal(t, "addresses", len(c.NodeIPs), 2)
	if strings.Contains(warnings, "rotateCertificates") || strings.Contains(warnings, "eviction") {
		t.Errorf("warnings:\n%s", warnings)
	}
}

func TestDefaultsAreSecureWithoutAFile(t *testing.T) {
	c, _ := load(t)
	if *c.Authentication.Anonymous.Enabled || c.Authorization.Mode != "Webhook" || c.ReadOnlyPort != 0 || *c.SerializeImagePulls {
		t.Errorf("got %+v", c)
	}
}

func TestFlagsBeatDropInsWhichBeatTheFile(t *testing.T) {
	dir, dropIns := t.TempDir(), t.TempDir()
	file := write(t, dir, "config.yaml", header+`
maxPods: 1
podsPerCore: 1
port: 1
oomScoreAdj: 0
staticPodPath: manifests
clusterDNS: [10.0.0.1, 10.0.0.2]
kubeReserved: {cpu: 1m, memory: 1Mi}
systemReserved: {cpu: 1m}
featureGates: {A: true}
`)
	write(t, dropIns, "20-b.conf", header+"maxPods: 3\npodsPerCore: 3\nkubeReserved: {cpu: null, pid: '9'}\n")
	write(t, dropIns, "10-a.conf", header+"podsPerCore: 2\nclusterDNS: [10.0.0.3]\nevictionHard: {memory.available: 1Gi}\n")
	write(t, dropIns, "30-c.conf.bak", "not read")
	c, _ := load(t, "--max_pods=4", "--config", file, "--config-dir", dropIns, "--feature-gates=B=false",
		"--system-reserved=memory=2Mi", "--system-reserved=pid=2", "--event-burst=0")

	equal(t, "numbers", []int32{c.Port, c.PodsPerCore, c.MaxPods, *c.OOMScoreAdj, c.EventBurst}, []int32{1, 3, 4, 0, 0})
	equal(t, "a list in a drop-in", c.ClusterDNS, []string{"10.0.0.3"})
	equal(t, "a map in a drop-in", c.KubeReserved, map[string]string{"memory": "1Mi", "pid": "9"})
	equal(t, "a map in flags", c.SystemReserved, map[string]string{"memory": "2Mi", "pid": "2"})
	equal(t, "gates", c.FeatureGates, map[string]bool{"A": true, "B": false})
	equal(t, "thresholds", []string{c.EvictionHard[MemoryAvailable], c.EvictionHard[NodeFSAvailable]}, []string{"1Gi", "10%"})
	equal(t, "a relative path", c.StaticPodPath, filepath.Join(dir, "manifests"))
}

func TestAFileWorksAsPeopleSaveIt(t *testing.T) {
	clean := header + "maxPods: 7\n"
	dir := t.TempDir()
	want, _ := load(t, "--config", write(t, dir, "c", clean))
	for name, text := range map[string]string{
		"CRLF and BOM": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"separators":   "# ours\n---\n" + clean + "---\n",
		"repeated key": header + "maxPods: 6\nmaxPods: 7\n",
		"JSON":         "{\n\t\"apiVersion\": \"kubelet.config.k8s.io/v1beta1\",\n\t\"kind\": \"KubeletConfiguration\",\n\t\"maxPods\": 7\n}",
	} {
		if got, _ := load(t, "--config", write(t, dir, "c", text)); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestWhatHasNoEffectIsNamed(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", header+"maxpods: 3\nauthorization: {mod: x}\nfeatureGates: {Odd: true}\nlogging: {vmodule: [{filePattern: a, verbosity: 1}]}\n")
	_, warnings := load(t, "--config", file, "--experimental-mounter-path=/x")
	for _, want := range []string{`"maxpods"`, `"authorization.mod"`, `"Odd"`, "c.yaml: logging.vmodule", "--experimental-mounter-path"} {
		if !strings.Contains(warnings, want) {
			t.Errorf("no %s in:\n%s", want, warnings)
		}
	}
}

func TestBadInputNamesItsPlaceAndCause(t *testing.T) {
	for _, test := range []struct{ file, flag, want string }{
		{file: header + "a: b\n  c: d\n", want: "c.yaml: yaml: line 4"},
		{file: "", want: "c.yaml: kind: missing"},
		{file: "- a\n", want: "c.yaml: want a KubeletConfiguration"},
		{file: "kind: Pod\n", want: `c.yaml: kind: got "Pod"`},
		{file: header + "---\nmaxPods: 1\n", want: "more than one YAML document"},
		{file: header + strings.Repeat("#", maxFileSize), want: "c.yaml is larger than the limit"},
		{file: header + "syncFrequency: soon\n", want: `c.yaml: syncFrequency: time: invalid duration "soon"`},
		{file: header + "maxPods: many\n", want: "c.yaml: maxPods: json: cannot unmarshal string"},
		{file: header + "authorization: {mode: Open}\n", want: `c.yaml: authorization.mode: got "Open"`},
		{file: header + "evictionHard: {memory.available: 120%}\n", want: `c.yaml: evictionHard.memory.available: "120%"`},
		{file: header + "cpuManagerPolicy: static\n", want: "c.yaml: cpuManagerPolicy: static needs reservedSystemCPUs"},
		{file: header + "cpuManagerPolicyOptions: {fast: 'true'}\n", want: `c.yaml: cpuManagerPolicyOptions: unknown option "fast"`},
		{file: header + "cpuManagerPolicyOptions: {full-pcpus-only: 'true', distribute-cpus-across-cores: 'true'}\n", want: "cannot both be true"},
		{file: header + "topologyManagerPolicy: restricted\ntopologyManagerPolicyOptions: {max-allowable-numa-nodes: '4'}\n", want: "topologyManagerPolicyOptions: max-allowable-numa-nodes"},
		{file: header + "qosReserved: {memory: '50'}\n", want: "c.yaml: qosReserved: got memory=50"},
		{file: header + "enforceNodeAllocatable: [kube-reserved]\n", want: "c.yaml: enforceNodeAllocatable: needs kubeReservedCgroup"},
		{file: header + "port: 1\n", flag: "--port=70000", want: "--port: port: got 70000"},
		{file: header, flag: "--kube-reserved=gpu=1", want: "--kube-reserved: kubeReserved.gpu: unknown resource"},
		{file: header, flag: "--max-pods=99999999999", want: `"--max-pods"`},
		{file: header, flag: "--frobnicate", want: "unknown flag: --frobnicate"},
		{file: header, flag: "prxy", want: `unknown command or argument "prxy"`},
		{file: header, flag: "--config-dir=/absent", want: "--config-dir /absent"},
		{file: header, flag: "--node-ip=10.0.0.1,10.0.0.2", want: "one of each family"},
		{file: header, flag: "--node-labels=node-role.kubernetes.io/x=", want: "may not give itself"},
		{file: header, flag: "--node-labels=node.openshift.io/os_id=rhel,kubernetes.io/x=", want: "may not give itself"},
		{file: header, flag: "--pod-sysctls=vm.swappiness=1", want: `--pod-sysctls: defaultPodSysctls: "vm.swappiness" is not known to be namespaced`},
		{file: header, flag: "--pod-sysctls=net.*=1", want: "not the name of a sysctl"},
		{file: header, flag: "--pod-sysctls=net/../vm/swappiness=1", want: "not the name of a sysctl"},
		{file: header, flag: "--pod-sysctls=net.core.somaxconn=1,net/core/somaxconn=2", want: "the same sysctl"},
		{file: header, flag: "--register-with-taints=a:Never", want: `registerWithTaints: got "Never"`},
	} {
		args := append([]string{"--config", write(t, t.TempDir(), "c.yaml", test.file)}, strings.Fields(test.flag)...)
		if _, _, err := Load(args); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("got %v, want %q", err, test.want)
		}
	}
}

func TestEachFlagMeansWhatItDoesToStock(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", header+"address: 192.0.2.1\nreservedMemory: [{numaNode: 0, limits: {memory: 1Gi}}]\n")
	c, warnings := load(t, "--config", file, "--node-labels=node.kubernetes.io/node, a = b", "--node_labels=c=", "--version=v1.34.1-gke.1",
		"--address=", "--healthz-bind-address=127.0.0.010", `--cluster-dns="10.0.0.1",10.0.0.2`, `--enforce-node-allocatable=""`, "-v=010", "--help=false",
		"--register-with-taints=a:NoSchedule", "--register-with-taints=b:NoExecute,c-", "--reserved-memory=", "--kube-api-content-type=", "--pod-infra-container-image=pause")
	equal(t, "labels", c.NodeLabels, map[string]string{"node.kubernetes.io/node": "", "a": "b", "c": ""})
	equal(t, "texts", []string{c.Release.String(), c.Address, c.HealthzBindAddress, c.ContentType, warnings}, []string{"v1.34.1-gke.1", "192.0.2.1", "127.0.0.10", "application/json", ""})
	equal(t, "a quoted item", c.ClusterDNS, []string{"10.0.0.1", "10.0.0.2"})
	equal(t, "numbers", []int{int(c.Logging.Verbosity), len(c.EnforceNodeAllocatable), len(c.ReservedMemory), len(c.RegisterWithTaints)}, []int{10, 0, 1, 1})
	equal(t, "the taint", c.RegisterWithTaints[0].Key, "b")

	c, warnings = load(t, "--config", file, "--version=v1.33.0", "--node-ip=unset")
	if c.Release.String() != "v1.34.3+keelson.0.1.0" || len(c.NodeIPs) > 0 || !strings.Contains(warnings, "--version=v1.33.0") || !strings.Contains(warnings, `"unset"`) {
		t.Errorf("got %s and %v, with warnings %q", c.Release, c.NodeIPs, warnings)
	}
}

func TestAGateThatChangesNothingDrawsNoWarningAndAnotherIsNamed(t *testing.T) {
	file := write(t, t.TempDir(), "c.yaml", header+"featureGates: {RotateKubeletServerCertificate: true, KubeletEnsureSecretPulledImages: false}\nconfigMapAndSecretChangeDetectionStrategy: Cache\n")
	c, warnings := load(t, "--config", file)
	equal(t, "warnings", warnings, "")
	equal(t, "the policy", c.ImagePullCredentialsVerificationPolicy, "NeverVerify")
	if _, _, err := Load([]string{"--config", file, "--feature-gates=KubeletPSI=false"}); err == nil || !strings.Contains(err.Error(), "--feature-gates: featureGates.KubeletPSI=false") {
		t.Errorf("got %v", err)
	}
}

func TestVersionAndHelpNeedNoFile(t *testing.T) {
	for _, arg := range []string{"--version", "--version=raw"} {
		if _, _, err := Load([]string{"--config=/absent", arg}); !errors.As(err, new(VersionRequest)) {
			t.Errorf("%s: got %v", arg, err)
		}
	}
	if _, _, err := Load([]string{"--config=/absent", "-h"}); !errors.Is(err, ErrHelp) {
		t.Errorf("-h: got %v", err)
	}
}
