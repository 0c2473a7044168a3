package admission

import (
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"keelson/internal/podspec"
)

const critical = "priority: 2000000000, "

func decode[T any](t *testing.T, text string) *T {
	t.Helper()
	value := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), value); err != nil {
		t.Fatal(err)
	}
	return value
}

func testNode(t *testing.T) *v1.Node {
	return decode[v1.Node](t, `{metadata: {name: n1, labels: {zone: a}},
status: {allocatable: {pods: 5, cpu: 2, memory: 1000, ephemeral-storage: 100, hugepages-2Mi: 2Mi, example.com/gpu: 1}}}`)
}

// pods makes a pod of each spec, with the UIDs 0, 1, 2...
func pods(t *testing.T, specs ...string) (all []*v1.Pod) {
	for i, spec := range specs {
		pod := decode[v1.Pod](t, "spec: {"+spec+"}")
		pod.UID = types.UID(fmt.Sprint(i))
		all = append(all, pod)
	}
	return all
}

func admittedPods(pods []*v1.Pod) *AdmittedPods {
	all := &AdmittedPods{}
	for _, pod := range pods {
		all.Set(pod)
	}
	return all
}

func asks(list string) string { return "containers: [resources: {requests: {" + list + "}}]" }
func holds(list string) string {
	return "containers: [resources: {requests: {" + list + "}, limits: {" + list + "}}]"
}
func port(fields string) string  { return "containers: [ports: [{hostPort: 80, " + fields + "}]]" }
func sysctls(name string) string { return "securityContext: {sysctls: [name: " + name + "]}" }

func TestCheck(t *testing.T) {
	for name, c := range map[string]struct {
		specs              []string // the pod, then the others
		reason, message    string
		shortage, affinity bool
	}{
		"exact fit":          {specs: []string{asks("cpu: 1"), asks("cpu: 1")}},
		"cpu":                {[]string{asks("cpu: 1001m"), asks("cpu: 1")}, "OutOfcpu", "Node didn't have enough resource: cpu, requested: 1001, used: 1000, capacity: 2000", true, false},
		"asks for nothing":   {specs: []string{"", asks("cpu: 3")}},
		"pods":               {[]string{"", "", "", "", "", ""}, "OutOfpods", "used: 5", true, false},
		"storage":            {[]string{asks("ephemeral-storage: 101")}, "OutOfephemeral-storage", "", true, false},
		"absent huge pages":  {[]string{asks("hugepages-1Gi: 1Gi")}, "OutOfhugepages-1Gi", "", true, false},
		"extended":           {[]string{asks("example.com/gpu: 2")}, "OutOfexample.com/gpu", "", true, false},
		"absent extended":    {specs: []string{asks("example.com/licence: 2")}},
		"overhead":           {[]string{"overhead: {memory: 1}, " + asks("memory: 1000")}, "OutOfmemory", "requested: 1001", true, false},
		"pod level":          {[]string{"resources: {requests: {cpu: 3}}, " + asks("cpu: 1")}, "OutOfcpu", "requested: 3000", true, false},
		"init is not added":  {specs: []string{"initContainers: [resources: {requests: {cpu: 2}}], " + asks("cpu: 2")}},
		"sidecar is added":   {[]string{"initContainers: [{restartPolicy: Always, resources: {requests: {cpu: 1}}}], " + asks("cpu: 2")}, "OutOfcpu", "", true, false},
		"port on any IP":     {[]string{port("hostIP: 10.0.0.1"), port("protocol: TCP")}, "NodePorts", "80/TCP", true, false},
		"port on another IP": {specs: []string{port("hostIP: 10.0.0.1"), port("hostIP: 10.0.0.2")}},
		"port of UDP":        {specs: []string{port("protocol: UDP"), port("")}},
		"selector":           {[]string{"nodeSelector: {zone: b}"}, "NodeAffinity", "Predicate NodeAffinity failed", false, true},
		"selector matches":   {specs: []string{"nodeSelector: {zone: a}"}},
		"selector and cpu":   {[]string{"nodeSelector: {zone: b}, " + asks("cpu: 3")}, "OutOfcpu", "", false, true},
		"node name":          {specs: []string{"nodeName: n2"}, reason: "NodeName"},
		"OS":                 {specs: []string{"os: {name: windows}"}, reason: "PodOSNotSupported"},
		"safe sysctl":        {specs: []string{sysctls("kernel/shm_rmid_forced")}},
		"allowed sysctl":     {specs: []string{sysctls("net.core.somaxconn")}},
		"unsafe sysctl":      {specs: []string{sysctls("kernel.msgmax")}, reason: "SysctlForbidden", message: `"kernel.msgmax" not allowlisted`},
		"sysctl of the host": {specs: []string{"hostNetwork: true, " + sysctls("net.core.somaxconn")}, reason: "SysctlForbidden", message: "host Net enabled"},
		"AppArmor":           {specs: []string{"containers: [securityContext: {appArmorProfile: {type: RuntimeDefault}}]"}, reason: "AppArmor"},
		"unconfined":         {specs: []string{"securityContext: {appArmorProfile: {type: Unconfined}}"}},
		"strict groups":      {specs: []string{"securityContext: {supplementalGroupsPolicy: Strict}"}, reason: "SupplementalGroupsPolicyNotSupported"},
		"hostname override":  {specs: []string{"hostnameOverride: a"}},
		"restart rules":      {specs: []string{"containers: [{name: c, restartPolicyRules: [action: Restart]}]"}},
		"unknown action":     {specs: []string{"containers: [{name: c, restartPolicyRules: [action: Terminate]}]"}, reason: ReasonUnsupported, message: "spec.containers[c].restartPolicyRules.action: Terminate"},
		"env file":           {specs: []string{"containers: [env: [valueFrom: {fileKeyRef: {key: k}}]]"}},
		"critical misplaced": {[]string{critical + "nodeSelector: {zone: b}, " + asks("cpu: 1"), asks("cpu: 2")}, "NodeAffinity", "", false, true},
		"critical vs equal":  {[]string{critical + asks("cpu: 1"), critical + asks("cpu: 2")}, "UnexpectedAdmissionError", "no set of running pods", true, false},
	} {
		t.Run(name, func(t *testing.T) {
			all := pods(t, c.specs...)
			got := Check(all[0], admittedPods(all), testNode(t), Policy{AllowedUnsafeSysctls: []string{"net.core.*"}})
			if got.Reason != c.reason || !strings.Contains(got.Message, c.message) || got.Shortage != c.shortage || got.Affinity != c.affinity || got.Preempt != nil {
				t.Errorf("got %+v, want %+v", got, c)
			}
		})
	}
}

func TestOnlyNoExecuteTaintsRefuseAndNeverAStaticPod(t *testing.T) {
	node := testNode(t)
	node.Spec.Taints = []v1.Taint{{Key: "a", Effect: v1.TaintEffectNoSchedule}, {Key: "b", Effect: v1.TaintEffectNoExecute}}
	all := pods(t, "", "tolerations: [{key: b, operator: Exists}]", "")
	all[2].Annotations = map[string]string{podspec.SourceAnnotation: podspec.SourceHTTP}
	for i, want := range []string{"TaintToleration", "", ""} {
		if got := Check(all[i], nil, node, Policy{}); got.Reason != want {
			t.Errorf("pod %d: got %+v, want %q", i, got, want)
		}
	}
}

func TestCriticalPodPreemptsAsLittleAsItCan(t *testing.T) {
	for name, c := range map[string]struct {
		specs []string
		want  string
	}{
		"best effort for a place": {[]string{critical, holds("cpu: 1m, memory: 1"), asks("cpu: 1m"), "", "", asks("cpu: 1m")}, "3"},
		"the smallest that does":  {[]string{critical + asks("memory: 200"), asks("memory: 600"), asks("memory: 300"), asks("memory: 100"), ""}, "2"},
		"burstable first":         {[]string{critical + asks("memory: 400"), holds("cpu: 1, memory: 600"), asks("memory: 200"), asks("memory: 200")}, "3 2"},
		"guaranteed alone":        {[]string{critical + asks("memory: 500"), holds("cpu: 1, memory: 900"), asks("memory: 100")}, "1"},
		"both, lowest first":      {[]string{critical + asks("memory: 1000"), holds("cpu: 1, memory: 900"), asks("memory: 100")}, "2 1"},
		"a lower critical pod":    {[]string{"priority: 2000001000, " + asks("cpu: 1"), critical + asks("cpu: 2")}, "1"},
	} {
		t.Run(name, func(t *testing.T) {
			all := pods(t, c.specs...)
			result := Check(all[0], admittedPods(all[1:]), testNode(t), Policy{})
			var uids []string
			for _, victim := range result.Preempt {
				uids = append(uids, string(victim.UID))
			}
			if got := strings.Join(uids, " "); result.Reason != "" || got != c.want {
				t.Errorf("got %q and victims %q, want %q", result.Reason, got, c.want)
			}
		})
	}
}

func TestAdmittedPodsCountOnlyTheLatestVersionOfEachPod(t *testing.T) {
	all := pods(t, asks("cpu: 1500m"), port(""), asks("cpu: 1"), port(""))
	others := admittedPods(all[:2])
	expect := func(when, forCPU, forPort string) {
		t.Helper()
		if cpu, port := Check(all[2], others, testNode(t), Policy{}), Check(all[3], others, testNode(t), Policy{}); cpu.Reason != forCPU || port.Reason != forPort {
			t.Errorf("%s: got %+v and %+v, want %q and %q", when, cpu, port, forCPU, forPort)
		}
	}
	expect("at first", "OutOfcpu", "NodePorts")
	others.Set(pods(t, asks("cpu: 1"))[0])
	expect("after a resize", "", "NodePorts")
	others.Remove(all[1].UID)
	others.Remove(all[1].UID)
	expect("after a departure", "", "")
	if others.used[v1.ResourcePods] != 1 || others.used[v1.ResourceCPU] != 1000 {
		t.Errorf("the total is %v, want that of one pod with one CPU", others.used)
	}
}

func TestResize(t *testing.T) {
	for _, c := range []struct{ spec, reason, message string }{
		{"nodeSelector: {zone: gone}, " + asks("cpu: 1"), "", ""},
		{asks("cpu: 2"), v1.PodReasonDeferred, "Node didn't have enough resource: cpu, requested: 2000, used: 1000, capacity: 2000"},
		{asks("cpu: 3"), v1.PodReasonInfeasible, "Node didn't have enough capacity: cpu, requested: 3000, capacity: 2000"},
		{asks("cpu: 3, memory: 1001"), v1.PodReasonInfeasible, "Node didn't have enough capacity: memory, requested: 1001, capacity: 1000"},
	} {
		all := pods(t, c.spec, asks("cpu: 1"))
		if reason, message := Resize(all[0], admittedPods(all), testNode(t)); reason != c.reason || message != c.message {
			t.Errorf("%s: got %q, %q", c.spec, reason, message)
		}
	}
}

func TestPolicyRefusesSysctlsOfTheWholeMachine(t *testing.T) {
	for pattern, ok := range map[string]bool{"net.*": true, "kernel.msg*": true, "*": false, "vm.swappiness": false} {
		if err := (Policy{AllowedUnsafeSysctls: []string{pattern}}).Validate(); (err == nil) != ok {
			t.Errorf("%s: got %v", pattern, err)
		}
	}
}

func TestPressureRefusesWhatWouldBeEvictedAgain(t *testing.T) {
	for _, c := range []struct {
		condition v1.NodeConditionType
		spec      string
		refused   bool
	}{
		{v1.NodeMemoryPressure, "", true},
		{v1.NodeMemoryPressure, asks("memory: 1"), false},
		{v1.NodeMemoryPressure, "tolerations: [operator: Exists]", false},
		{v1.NodeDiskPressure, asks("memory: 1"), true},
		{v1.NodeDiskPressure, critical + asks("memory: 1"), false},
		{v1.NodePIDPressure, "tolerations: [operator: Exists]", true},
		{v1.NodeReady, "", false},
	} {
		node := testNode(t)
		node.Status.Conditions = []v1.NodeCondition{{Type: c.condition, Status: v1.ConditionTrue}}
		if result := Check(pods(t, c.spec)[0], nil, node, Policy{}); (result.Reason == "Evicted") != c.refused {
			t.Errorf("under %s, a pod with %q got %+v", c.condition, c.spec, result)
		}
	}
}
