package cni

import (
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/repo"
)

// What kubeadm init leaves for nodes to read.
const kubeadmConfig = `
{apiVersion: v1, kind: ConfigMap, metadata: {namespace: kube-system, name: kubeadm-config},
  data: {ClusterConfiguration: "networking: {podSubnet: 10.244.0.0/16}"}}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {namespace: kube-system, name: kubeadm-config},
  rules: [{apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config], verbs: [get]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {namespace: kube-system, name: kubeadm-config},
  roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubeadm-config}, subjects: [{kind: Group, name: "system:nodes"}]}
`

func applyUntilEnd(f *labtest.Fixture, manifest string) (undo func()) {
	f.Helper()
	f.Must(cluster.Apply(f.Ctx, manifest))
	undo = func() {
		_, err := cluster.Hub.RunWithInput(f.Ctx, manifest, "kubectl", "delete", "--ignore-not-found", "-f", "-")
		f.Must(err)
	}
	f.Cleanup(undo)
	return undo
}

func TestWithOnlyAProxyModeOutsideClientsOfAClusterIPAreMasqueraded(t *testing.T) {
	f, node, far := labtest.Begin(t, cluster), cluster.Nodes[0], cluster.Nodes[1]
	rbac, err := repo.ReadFile("deploy/node-rbac.yaml")
	f.Must(err)
	applyUntilEnd(f, string(rbac))
	server := labtest.NewPod("server", far, v1.Container{Name: "app", Image: lab.Agnhost, Args: []string{"netexec", "--http-port=8080", "--udp-port=-1"}})
	server.Labels = map[string]string{"app": "server"}
	f.Create(server)
	client := f.Start(labtest.NewPod("client", node, v1.Container{Name: "app", Image: lab.Agnhost, Args: []string{"pause"}}))
	service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "server"}, Spec: v1.ServiceSpec{Selector: server.Labels, Ports: []v1.ServicePort{{Port: 8080}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	ip, url := service.Spec.ClusterIP, "http://"+service.Spec.ClusterIP+":8080/clientip"
	_, err = cluster.Hub.Run(f.Ctx, "ip", "route", "add", ip, "via", node.IP)
	f.Must(err)
	f.Cleanup(func() {
		_, err := cluster.Hub.Run(f.Ctx, "ip", "route", "del", ip)
		f.Must(err)
	})
	outsiderIsSeenAs := func(source string) func() error {
		return func() error {
			web := cluster.Hub.HTTP(nil)
			web.Timeout = 10 * labtest.Poll
			defer web.CloseIdleConnections()
			reply, err := web.Get(url)
			if err != nil {
				return err
			}
			body, err := io.ReadAll(reply.Body)
			return errors.Join(err, reply.Body.Close(), labtest.Want(strings.HasPrefix(string(body), source+":"), "it is seen as %s", body))
		}
	}
	start := func(flags ...string) {
		f.StopAgent(node, syscall.SIGTERM)
		f.On(node, "iptables -w -t nat -F KUBE-SERVICES") // so that the last run's rules answer for nothing
		f.Must(node.Start(f.Ctx, lab.Agent{Kind: lab.Keelson, NoProxy: true, Flags: append(flags, "--proxy-mode=iptables")}))
	}

	t.Log("On any network, by kubeadm's configuration")
	forget := applyUntilEnd(f, kubeadmConfig)
	start()
	f.Eventually("masquerade", outsiderIsSeenAs(node.IP))
	f.Must(f.Prints(client, "curl -sS -m 10 "+url+" | cut -d: -f1", client.Status.PodIP)())

	t.Log("Without that, on the built-in network")
	forget()
	replace(f, node, labConfig, "")
	removeBridgeAtEnd(f, node)
	start("--pod-network=bridge")
	f.Eventually("masquerade", outsiderIsSeenAs(node.IP))
}
