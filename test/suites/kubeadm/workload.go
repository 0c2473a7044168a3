package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// mirror returns the mirror pod of a component, once it is Ready.
func (c *Cluster) mirror(component string) (pod *v1.Pod) {
	c.Helper()
	c.Eventually(component, func(ctx context.Context) (err error) {
		if pod, err = c.client.CoreV1().Pods("kube-system").Get(ctx, component+"-"+c.First.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		return labtest.Want(labtest.IsReady(pod) && len(pod.Status.ContainerStatuses) > 0, "it is not Ready: %+v", pod.Status)
	})
	return pod
}

// Node returns a machine's Node, once Keelson has reported it Ready in this boot, at the control plane's version.
func (c *Cluster) Node(m Machine) (node *v1.Node) {
	c.Helper()
	boot := c.On(m, "cat /proc/sys/kernel/random/boot_id")
	c.Eventually(m.Name+" to be Ready", func(ctx context.Context) (err error) {
		if node, err = c.client.CoreV1().Nodes().Get(ctx, m.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		info := node.Status.NodeInfo
		ready := slices.ContainsFunc(node.Status.Conditions, func(c v1.NodeCondition) bool { return c.Type == v1.NodeReady && c.Status == v1.ConditionTrue })
		return labtest.Want(ready && info.BootID == boot && strings.HasPrefix(info.KubeletVersion, "v"+c.release.Version+"+keelson"), "it has %+v and %+v", info, node.Status.Conditions)
	})
	return node
}

// AwaitReady waits for every node, the control plane's mirror pods and CoreDNS.
func (c *Cluster) AwaitReady() {
	c.Helper()
	for _, m := range c.machines {
		c.Node(m)
	}
	for _, component := range controlPlane() {
		c.mirror(component)
	}
	c.ReadyPod("kube-system", "k8s-app=kube-dns")
}

// ReadyPod returns a pod with a label, once one is Ready.
func (c *Cluster) ReadyPod(namespace, label string) (pod *v1.Pod) {
	c.Helper()
	c.Eventually("a Ready pod with "+label, func(ctx context.Context) error {
		list, err := c.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: label})
		if err != nil {
			return err
		}
		for i := range list.Items {
			if pod = &list.Items[i]; labtest.IsReady(pod) {
				return nil
			}
		}
		return fmt.Errorf("none of %d is", len(list.Items))
	})
	return pod
}

const server = `
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      nodeSelector: {kubernetes.io/hostname: %s}
      tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      containers:
        - name: web
          image: %s
          command: [sh, -c, %q]
          volumeMounts: [{name: page, mountPath: /www/index.html, subPath: page}]
      volumes: [{name: page, configMap: {name: web}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: web}
data: {page: served}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: web}, ports: [{port: 80}]}
`

// Serve deploys the Service web, with one pod on a machine.
func (c *Cluster) Serve(on Machine) {
	c.Helper()
	c.kubectl(fmt.Sprintf(server, on.Name, lab.Busybox, "/bin/httpd -h /www; "+labtest.Idle), "apply", "--validate=false", "-f", "-")
	c.ReadyPod("default", "app=web")
}

// Call has a new pod on a machine fetch the page of the Service web by its name.
func (c *Cluster) Call(from Machine) {
	c.Helper()
	pods := c.client.CoreV1().Pods("default")
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "client-"}, Spec: v1.PodSpec{
		NodeName: from.Name, RestartPolicy: v1.RestartPolicyNever,
		Containers: []v1.Container{labtest.Shell("app", "until timeout 20 wget -qO- http://web; do sleep 2; done; echo")},
	}}
	var name string
	c.Eventually("a client on "+from.Name, func(ctx context.Context) error {
		created, err := pods.Create(ctx, pod, metav1.CreateOptions{})
		if err == nil {
			name = created.Name
		}
		return err
	})
	c.Eventually(name+" to log the Service's page", func(ctx context.Context) error {
		log, err := pods.GetLogs(name, &v1.PodLogOptions{TailLines: new(int64(5))}).DoRaw(ctx)
		return labtest.Want(err == nil && strings.Contains(string(log), "served"), "its log (error: %v): %s", err, log)
	})
}
