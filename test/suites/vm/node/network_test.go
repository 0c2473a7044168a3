package node

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/labtest"
)

func TestAClusterIPLeadsThroughIPVS(t *testing.T) {
	f := begin(t)
	server := newPod("server", "trap 'exit 0' TERM; echo served >/tmp/index.html; httpd -f -p 8080 -h /tmp & wait", bestEffort())
	server.Labels = map[string]string{"app": "server"}
	service, err := f.Client.CoreV1().Services(f.NS).Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: "server"},
		Spec:       v1.ServiceSpec{Selector: server.Labels, Ports: []v1.ServicePort{{Port: 80, TargetPort: intstr.FromInt32(8080)}}},
	}, metav1.CreateOptions{})
	f.Must(err)
	server = f.start(server)[0]
	address := service.Spec.ClusterIP

	rule := fmt.Sprintf("-a -t %s:80 -r %s:8080", address, server.Status.PodIP)
	f.eventually("IPVS to have the endpoint", func() error {
		rules := f.shell("ipvsadm --save -n")
		return labtest.Want(strings.Contains(rules, rule), "it lacks %q:\n%s", rule, rules)
	})
	f.eventually("the node to reach the Service", func() error {
		page, err := vm.Shell(f.Ctx, `curl -sS --max-time 20 "http://$1/"`, address)
		return errors.Join(err, labtest.Want(page == "served", "it got %q", page))
	})
	f.Create(newPod("client", "timeout 60 wget -qO- http://"+address+"/", bestEffort()))
	f.AwaitEnd("client", v1.PodSucceeded)
	if page := f.Logs("client", v1.PodLogOptions{}); page != "served\n" {
		t.Errorf("a pod got %q from the Service", page)
	}
}

func TestAnNFSVolumeIsMountedAndLeftIntact(t *testing.T) {
	f := begin(t)
	share := "/srv/" + f.NS
	f.shell(`mkdir -p "$1"; echo from-the-server >"$1/greeting"
systemctl start nfs-server
exportfs -o rw,no_root_squash,no_subtree_check "$2:$1"`, share, vm.IP)
	mounts := func() (found []string) {
		for line := range strings.Lines(f.read("/proc/1/mounts")) {
			if strings.HasPrefix(line, vm.IP+":"+share+" ") {
				found = append(found, line)
			}
		}
		return found
	}

	script := "cat /share/greeting && echo from-the-pod >/share/reply && echo written || exit 1; " + labtest.Idle
	pod := f.start(mount(newPod("client", script, bestEffort()), "/share", v1.VolumeSource{NFS: &v1.NFSVolumeSource{Server: vm.IP, Path: share}}))[0]
	f.awaitOutput(pod, "from-the-server\nwritten")
	dir := fmt.Sprintf(" /var/lib/kubelet/pods/%s/volumes/kubernetes.io~nfs/data nfs", pod.UID)
	if found := mounts(); len(found) != 1 || !strings.Contains(found[0], dir) {
		t.Errorf("the share is mounted as %q, want once, with %q", found, dir)
	}

	f.Delete(pod.Name, 60)
	f.AwaitGone(pod.Name)
	f.eventually("the share to be unmounted", func() error {
		found := mounts()
		return labtest.Want(len(found) == 0, "it is mounted as %q", found)
	})
	f.check("after the pod's deletion", files{share + "/greeting": "from-the-server", share + "/reply": "from-the-pod"})
}
