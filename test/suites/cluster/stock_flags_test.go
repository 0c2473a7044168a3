package cluster

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// stockHelp returns a program's path and its help.
func (f *fixture) stockHelp(name string) (program, help string) {
	f.Helper()
	program = cluster.Cache.Find(name)
	return program, f.On(node1, program+" --help")
}

// flagForms holds unusual values that stock takes, by a flag's name or else by the type in its help.
func flagForms(stockVersion string) map[string][]string {
	whole, toggle := []string{"7", "-1", "0x10", "010", "+3", "1_000"}, []string{"true", "False", "1", "0", "t", "F"}
	thresholds := []string{"", "memory.available<1Gi", " memory.available < 5% ,,nodefs.available<1Gi,"}
	options := []string{"a=b", " a = b ", "a=b,c=d"}
	return map[string][]string{
		"": toggle, "--seccomp-default": toggle, "int": whole, "int32": whole, "float32": {"1.5", "1e2", "7"},
		"string": {"", "x", "a b,c=d"}, "LocalMode": {"NodeCIDR", "ClusterCIDR"}, "ProxyMode": {"ipvs", "nftables"},
		"strings": {"", "a,b", `"a,b",c`, `""`, "a,,b,"}, "duration": {"0", "1h2m3.5s", "-1s", "100us"}, "quantity": {"1Ki", "0", "1e3"},
		"ip": {"", "::", "010.0.0.1", "::ffff:10.0.0.1"}, "ipport": {"", "10.0.0.1", "[::]:1", "010.0.0.1:0"},
		"mapStringString": {"", "a=b", " a = b ,,c=,", "a=b=c"}, "mapStringBool": {"", "MemoryQoS=0", " MemoryQoS = False ,,"},
		"colonSeparatedMultimapStringString": {"", "a:b,a:c", " a : b:c ,"}, "Level": {"0", "08", "10"}, "pattern=N,...": {"", "a*=08,,b=1"},
		"[]v1.Taint":                   {"", "a:NoSchedule", "a=b:NoExecute,a=:PreferNoSchedule", "a-", "a:NoSchedule-"},
		"reserved-memory":              {"", "0:memory=1Gi", "0:memory=1Gi,hugepages-2Mi=2Mi;1:memory=1Gi"},
		"--cpu-manager-policy-options": options, "--topology-manager-policy-options": options,
		"--eviction-hard": thresholds, "--eviction-soft": thresholds,
		"--node-labels": {"", "node.kubernetes.io/node", "a, b = c ,,d="}, "--node-ip": {"", "010.0.0.1", "10.0.0.1, ::1", "unset"},
		"--cloud-provider": {"", "external"}, "--config": {""}, "--config-dir": {""}, "--help": {"false", "0"},
		"--version": {"false", "raw", "1", stockVersion + "-gke.1", stockVersion + "+a1b2c3"},
	}
}

// Each round gives every flag at once, and ends with --version, so that nothing runs.
func TestEachFlagTakesTheFormsThatStocksTakes(t *testing.T) {
	f := parallel(t)
	for name, own := range map[string][]string{"kubelet": {keelson}, "kube-proxy": {keelson, "proxy"}} {
		stock, help := f.stockHelp(name)
		forms := flagForms(strings.TrimPrefix(f.On(node1, stock+" --version"), "Kubernetes "))
		flags := regexp.MustCompile(`(?m)^ {2,6}(?:-\w, )?(--[\w-]+) ?(\S*)`).FindAllStringSubmatch(help, -1)
		f.Must(labtest.Want(len(flags) > 50, "the help of %s lists %d flags", name, len(flags)))
		for round := range 6 {
			var args []string
			for _, flag := range flags {
				values, known := forms[flag[1]]
				if !known {
					values, known = forms[flag[2]]
				}
				f.Must(labtest.Want(known, "%s %s: no forms are listed for its type %q", name, flag[1], flag[2]))
				value, underscored := values[round%len(values)], "--"+strings.ReplaceAll(flag[1][2:], "-", "_")
				// Stock takes no --reserved-memory after an empty one.
				if args = append(args, flag[1]+"="+value); value != "" {
					args = append(args, underscored+"="+value)
				}
				if slices.Contains([]string{"string", "strings", "int32", "duration", "mapStringString"}, flag[2]) {
					args = append(args, flag[1], value)
				}
			}
			args = append(args, "-v", "2", "-v=3", "-v4", "--version")
			for _, program := range [][]string{{stock}, own} {
				if out, err := node1.Run(f.Ctx, slices.Concat(program, args)...); err != nil || !strings.Contains(out, "Kubernetes v1.") {
					text := fmt.Sprint(err)
					t.Errorf("%s, round %d: %.200s: …%s", program, round, out, text[max(0, len(text)-400):])
				}
			}
		}
	}
}

func TestTheTableOfGatesHasStocksStagesAndDefaults(t *testing.T) {
	f := parallel(t)
	table, err := repo.ReadFile("internal/gates/gates.txt")
	f.Must(err)
	for _, name := range []string{"kubelet", "kube-proxy"} {
		_, help := f.stockHelp(name)
		gates := regexp.MustCompile(`(\w+)=true\|false \((\w+) - default=(\w+)\)`).FindAllStringSubmatch(help, -1)
		f.Must(labtest.Want(len(gates) > 50, "the help of %s lists %d gates", name, len(gates)))
		for _, gate := range gates {
			row := regexp.MustCompile(`(?m)^` + gate[1] + ` +\|.*`).Find(table)
			got, want := "", strings.ToLower(gate[2])+map[string]string{"true": " on", "false": " off"}[gate[3]]
			for _, stage := range regexp.MustCompile(`(1\.\d+) (\w+ o\w+)`).FindAllSubmatch(row, -1) {
				if string(stage[1]) <= cluster.Cache.Version {
					got = string(stage[2])
				}
			}
			if row != nil && got != want {
				t.Errorf("%s has %s, and the table has %q", name, gate[0], got)
			} else if !slices.Contains(append(strings.Fields(string(table)), "AllAlpha", "AllBeta"), gate[1]) {
				t.Errorf("%s has %s, and the table does not", name, gate[0])
			}
		}
	}
}

func TestGatesAreHonouredOrStopTheStart(t *testing.T) {
	f := serial(t)
	_, err := node2.Run(f.Ctx, keelson, "--feature-gates=KubeletPSI=false")
	if !strings.Contains(fmt.Sprint(err), "KubeletPSI=false is not supported") {
		t.Errorf("without KubeletPSI: got %v", err)
	}

	f.Reconfigure(node2, "authorization: {mode: AlwaysAllow}\nfeatureGates: {ExecProbeTimeout: false, ContainerCheckpoint: false, RotateKubeletServerCertificate: true}")
	app := labtest.Shell("app", labtest.Idle)
	app.LivenessProbe = labtest.ExecProbe("sleep 30")
	app.LivenessProbe.TimeoutSeconds = 1
	before := f.Start(labtest.NewPod("slow", node2, app))
	if event := f.AwaitEvent("slow", "Unhealthy", "timed out"); !strings.Contains(event.Message, "errored") {
		t.Fatalf("the timeout counts: %s", event.Message)
	}
	reply, err := client.CoreV1().RESTClient().Post().AbsPath("/api/v1/nodes", node2.Name, "proxy/checkpoint", f.NS, "slow/absent").DoRaw(f.Ctx)
	if err == nil || !strings.Contains(string(reply), "404 page not found") {
		t.Errorf("/checkpoint is served: %v: %s", err, reply)
	}
	f.AssertUndisturbed(before)
	for line := range strings.Lines(labtest.AgentLog(node2)) {
		if strings.Contains(line, "RotateKubeletServerCertificate") && !strings.Contains(line, "Effective KubeletConfiguration") {
			t.Errorf("a gate that changes nothing is noted: %s", line)
		}
	}
}

func TestTheNodeReportsTheVersionThatItIsGiven(t *testing.T) {
	f := serial(t)
	given := strings.Split(strings.TrimPrefix(f.On(node2, keelson+" --version"), "Kubernetes "), "+")[0] + "-gke.1"
	f.RestartAgent(node2, "--version="+given, "--node-labels=node.kubernetes.io/node")
	f.Eventually("the version", func() error {
		node, err := client.CoreV1().Nodes().Get(f.Ctx, node2.Name, metav1.GetOptions{})
		f.Must(err)
		return labtest.Want(node.Status.NodeInfo.KubeletVersion == given, "it is %s", node.Status.NodeInfo.KubeletVersion)
	})
}
