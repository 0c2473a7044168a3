package storage

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/test/harness/csi/rig"
	"keelson/test/harness/lab"
	"keelson/test/harness/lab/registry"
	"keelson/test/harness/labtest"
)

const statefulSet = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  selector: {matchLabels: {app: etcd}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      nodeSelector: {kubernetes.io/hostname: %s}
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 2000}
      containers:
      - name: app
        image: registry.lab/storage/etcd:1
        command: [/etcd, --data-dir=/data/etcd, "--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://127.0.0.1:2379"]
        readinessProbe: {httpGet: {path: /health, port: 2379}, periodSeconds: 1, timeoutSeconds: 60, failureThreshold: 60}
        volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
  - metadata: {name: data}
    spec: {storageClassName: ` + rig.Class + `, accessModes: [ReadWriteOnce], resources: {requests: {storage: 512Mi}}}
`

// A database is etcd in a StatefulSet, and the rows that it has been given.
type database struct {
	fixture
	volume *volume
	pod    *v1.Pod
	rows   []string
}

func TestDatabaseKeepsItsRows(t *testing.T) {
	f := serial(t)
	_, err := cluster.PushImage("storage/etcd:1", registry.Config{}, registry.Layer{"etcd": {Source: cluster.Cache.Find("etcd")}})
	f.Must(err)
	d := &database{fixture: f, volume: f.provision(rig.Volume{Claim: "data-etcd-0", FSType: "xfs", MiB: 512}), pod: &v1.Pod{}}
	d.deploy(node1)
	d.survived("its start")

	f.Delete(d.pod.Name, 30)
	d.awaitNewPod(node1)
	d.survived("the pod's deletion")

	d.deploy(node2)
	d.survived("the move to node2")

	// Nothing but the claim and its volume changes, as with a real resizer.
	d.volume.MiB = 1024
	f.Must(driver.Expand(f.Ctx, d.volume.Volume, d.volume.MiB))
	f.awaitExpanded(d.volume, d.pod)
	d.survived("the expansion")

	f.StopAgent(node2, syscall.SIGKILL)
	d.survived("the agent's death")
	f.StartAgent(node2)
	f.Settle(node2)
	d.survived("the agent's return")

	f.stopDriver(node2, syscall.SIGTERM)
	f.Must(driver.AwaitRegistered(f.Ctx, node2, false))
	f.Must(driver.StartDriver(f.Ctx, node2))
	f.Must(driver.AwaitRegistered(f.Ctx, node2, true))
	d.survived("the driver's restart")
	f.AssertUndisturbed(d.pod)

	f.stopDriver(node2, syscall.SIGKILL)
	f.Delete(d.pod.Name, 30)
	f.Must(driver.StartDriver(f.Ctx, node2))
	d.awaitNewPod(node2)
	d.survived("a deletion while the driver was dead")

	f.Must(f.Client.AppsV1().StatefulSets(f.NS).Delete(f.Ctx, "etcd", metav1.DeleteOptions{}))
	f.awaitReleased(d.volume)
}

func (d *database) deploy(node *lab.Node) {
	d.Helper()
	d.Must(cluster.Apply(d.Ctx, fmt.Sprintf(statefulSet, node.Name), "--namespace", d.NS))
	d.awaitNewPod(node)
}

func (d *database) awaitNewPod(node *lab.Node) {
	d.Helper()
	d.pod = d.Await("etcd-0", "is new, and Ready on "+node.Name, func(p *v1.Pod) bool {
		return p.UID != d.pod.UID && p.Spec.NodeName == node.Name && labtest.IsReady(p)
	})
	d.volume.users = append(d.volume.users, d.pod)
}

// survived adds a row, and checks that the database has every row so far.
func (d *database) survived(what string) {
	d.Helper()
	d.call("put", map[string][]byte{"key": fmt.Appendf(nil, "row%02d", len(d.rows)), "value": []byte(what)})
	d.rows = append(d.rows, what)
	got := d.call("range", map[string][]byte{"key": []byte("row"), "range_end": []byte("rox")})
	if fmt.Sprintf("%q", got) != fmt.Sprintf("%q", d.rows) {
		d.Fatalf("after %s, the rows are %q, want %q", what, got, d.rows)
	}
}

// call uses etcd's JSON gateway, and returns the values in the reply.
func (d *database) call(method string, request map[string][]byte) (values []string) {
	d.Helper()
	body, err := json.Marshal(request)
	d.Must(err)
	client := cluster.Hub.HTTP(nil)
	client.Timeout = d.WaitTimeout
	response, err := client.Post("http://"+d.pod.Status.PodIP+":2379/v3/kv/"+method, "application/json", bytes.NewReader(body))
	d.Must(err)
	defer func() { _ = response.Body.Close() }()
	var reply struct {
		Message string
		KVs     []struct{ Value []byte }
	}
	d.Must(json.NewDecoder(response.Body).Decode(&reply))
	d.Must(labtest.Want(response.StatusCode == http.StatusOK, "etcd's %s: %s: %s", method, response.Status, reply.Message))
	for _, row := range reply.KVs {
		values = append(values, string(row.Value))
	}
	return values
}
