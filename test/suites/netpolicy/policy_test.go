package netpolicy

import (
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

func TestPoliciesHoldInEachModeAndWithoutKeelson(t *testing.T) {
	f, near, far := begin(t), cluster.Nodes[0], cluster.Nodes[1]
	f.policy("deny-all", denyAll)
	f.policy("web", `{podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: chat}],
  from: [{namespaceSelector: {matchLabels: {team: shop}}, podSelector: {matchLabels: {role: client}}}]}]}`)
	f.policy("to-web", `{podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [confined]}]}, policyTypes: [Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: chat}]}]}`)
	f.Kubectl("label", "namespace", f.NS, "team=shop")
	service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "web"},
		Spec:       v1.ServiceSpec{Selector: map[string]string{"app": "web"}, Ports: []v1.ServicePort{{Port: 80, TargetPort: intstr.FromString("chat")}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	address := service.Spec.ClusterIP + ":80"

	web := chatter("web", near)
	web.Spec.Containers[0].ReadinessProbe = &v1.Probe{ProbeHandler: v1.ProbeHandler{TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(8080)}}, PeriodSeconds: 1}
	f.Create(web)
	nodes := map[string]*lab.Node{"web": near, "neighbour": near, "stranger": near, "remote": far, "confined": far}
	for _, name := range []string{"neighbour", "stranger", "remote", "confined"} {
		pod := chatter(name, nodes[name])
		if name != "stranger" {
			pod.Labels["role"] = "client"
		}
		f.Create(pod)
	}
	pids := map[string]int{}
	for name, node := range nodes {
		pids[name] = f.SandboxPID(node, f.Await(name, "is Ready", labtest.IsReady))
	}
	from := func(name string, want bool) func() error { return f.connects(nodes[name], pids[name], address, want) }
	holds := func(when string) {
		t.Helper()
		t.Log(when)
		for _, name := range []string{"neighbour", "remote", "web"} {
			f.Eventually(name+" to connect", from(name, true))
		}
		f.Must(from("stranger", false)())
		f.Must(from("confined", false)())
	}
	holds("In iptables mode")

	f.Must(f.says(near, "remote --to web --port chat", "is Allowed", "egress rule 1 of NetworkPolicy "+f.NS+"/to-web", "ingress rule 1 of NetworkPolicy "+f.NS+"/web")())
	f.Must(f.says(far, "confined --to web --port 8080", "is Denied", "confined is isolated by NetworkPolicy "+f.NS+"/deny-all")())
	f.Must(f.says(near, "web", "network policy")())
	for node, reason := range map[*lab.Node]string{near: "ingress", far: "egress"} {
		metrics := f.Kubectl("get", "--raw", "/api/v1/nodes/"+node.Name+"/proxy/metrics")
		if !regexp.MustCompile(`(?m)^keelson_network_policy_dropped_packets_total\{reason="` + reason + `"\} [1-9]`).MatchString(metrics) {
			t.Errorf("%s has counted no drop for %s", node.Name, reason)
		}
	}

	t.Log("Labels take effect")
	f.Kubectl("label", "pod", "remote", "role-")
	f.Kubectl("label", "pod", "stranger", "role=client")
	f.Eventually("the remote pod to lose its right", from("remote", false))
	f.Eventually("the local pod to gain it", from("stranger", true))
	f.Kubectl("label", "pod", "remote", "role=client")
	f.Kubectl("label", "pod", "stranger", "role-")
	f.Eventually("the local pod to lose it", from("stranger", false))
	f.Eventually("the remote pod to regain it", from("remote", true))

	f.On(near, "nft delete table inet "+table)
	f.Eventually("the table to be repaired", from("stranger", false))

	for _, mode := range []string{"nftables", "ebpf"} {
		for _, node := range cluster.Nodes {
			f.StopAgent(node, syscall.SIGKILL)
		}
		holds("With Keelson down")
		for _, node := range cluster.Nodes {
			f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, ProxyConfig: "mode: " + mode}))
		}
		for _, node := range cluster.Nodes {
			f.Eventually("the mode "+mode, f.says(node, "service/web", "mode "+mode))
		}
		holds("In " + mode + " mode")
	}

	t.Log("Turning enforcement off removes the table, and so does cleanup")
	f.RestartAgent(near, "--network-policy=false")
	f.Eventually("all to connect", from("stranger", true))
	f.Must(f.hasTable(near, false)())
	f.StopAgent(far, syscall.SIGTERM)
	_, err = f.keelson(far, "cleanup")
	f.Must(err)
	f.Must(f.hasTable(far, false)())
}

func TestWithoutRightsRunningPodsAreLeftAloneAndNewOnesWait(t *testing.T) {
	f, node := begin(t), cluster.Nodes[0]
	f.policy("web", `{podSelector: {matchLabels: {app: web}}, ingress: [{from: [{podSelector: {matchLabels: {app: client}}}]}]}`)
	f.Create(chatter("client", node))
	f.Create(chatter("stranger", node))
	web := f.Start(chatter("web", node))
	client, stranger := f.SandboxPID(node, f.Await("client", "is Ready", labtest.IsReady)), f.SandboxPID(node, f.Await("stranger", "is Ready", labtest.IsReady))

	rbac, err := repo.ReadFile("deploy/bridge-rbac.yaml")
	f.Must(err)
	f.Cleanup(func() { f.Must(cluster.Apply(f.Ctx, string(rbac))) })
	f.Kubectl("delete", "clusterrolebinding", "keelson:bridge")
	f.RestartAgent(node)
	f.Create(chatter("new", node))
	f.Create(chatter("deleted", node))
	remedy := []string{"may not list and watch networkpolicies", "kubectl apply -f deploy/bridge-rbac.yaml", "--network-policy=false"}
	f.Eventually("why to name the remedy", f.says(node, "new", remedy...))
	f.Must(f.says(node, "node", remedy...)())
	f.Must(labtest.Want(strings.Contains(labtest.AgentLog(node), remedy[1]), "the log lacks the remedy"))
	f.Throughout(2*time.Second, func() error {
		sandboxes, _ := f.InRuntime(node, f.Get("new"))
		return labtest.Want(len(sandboxes) == 0, "the new pod has a sandbox")
	})
	f.Delete("deleted", 1)
	f.AwaitGone("deleted")
	f.Eventually("the client to connect", f.connects(node, client, addressOf(web), true))
	f.Must(f.connects(node, stranger, addressOf(web), false)())

	f.Must(cluster.Apply(f.Ctx, string(rbac)))
	f.Await("new", "is Ready", labtest.IsReady)
	f.AssertUndisturbed(web)

	f.Kubectl("delete", "networkpolicy", "web")
	f.Eventually("the table to go with the last policy", f.hasTable(node, false))
}
