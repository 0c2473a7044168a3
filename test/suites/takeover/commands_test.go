package takeover

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
)

// footprint is all that install would change.
func (f fixture) footprint() string {
	f.Helper()
	return strings.Join([]string{
		f.agent(),
		f.On(node, "find /etc/systemd/system/kubelet.service.d /etc/keelson -type f 2>/dev/null | sort | xargs md5sum"),
		f.Kubectl("get", "node", node.Name, "-o=jsonpath={.metadata.labels}"),
		f.Kubectl("get", "daemonset", "kube-proxy", "--namespace=kube-system", "-o=jsonpath={.metadata.generation}"),
		f.Kubectl("get", "clusterrole,clusterrolebinding", "keelson:node-proxy", "--ignore-not-found", "-o=name"),
	}, "\n")
}

// unchangedBy returns what a command prints, and how it ends.
func (f fixture) unchangedBy(args ...string) (string, error) {
	f.Helper()
	before := f.footprint()
	out, err := f.run(args...)
	if after := f.footprint(); after != before {
		f.Fatalf("keelson %s changed\n%s\nto\n%s\nand printed\n%s", args, before, after, out)
	}
	return out, err
}

func (f fixture) setExtraFlags(flags string) {
	f.Helper()
	f.Cleanup(func() { f.On(node, "rm -f /etc/default/kubelet") })
	f.Must(node.WriteFile(f.Ctx, "/etc/default/kubelet", "KUBELET_EXTRA_ARGS='"+flags+"'\n", 0o644))
}

func TestDoctorNamesEachObstacleWithARemedyAndInstallStopsAtThem(t *testing.T) {
	f := begin(t)
	f.Kubectl("delete", "clusterrole,clusterrolebinding", "keelson:node-proxy", "--ignore-not-found")
	f.setExtraFlags("--feature-gates=KubeletTracing=true,OfTheDistribution=true")
	pod := labtest.NewPod("legacy", node, labtest.Shell("app", labtest.Idle))
	pod.Spec.Volumes = []v1.Volume{{Name: "old", VolumeSource: v1.VolumeSource{FlexVolume: &v1.FlexVolumeSource{Driver: "example/none"}}}}
	pod.Spec.Containers[0].VolumeMounts = []v1.VolumeMount{{Name: "old", MountPath: "/old"}}
	f.Create(pod)
	f.Cleanup(func() { f.Delete(pod.Name, 0) })

	out, err := f.unchangedBy("doctor", "-o", "json")
	type finding struct{ Level, Check, Message, Remedy string }
	var report struct {
		Safe     bool
		Findings []finding
	}
	if bad := json.Unmarshal([]byte(out), &report); bad != nil || err == nil || report.Safe {
		t.Fatalf("want a report that it is unsafe, and a failure; got %v, %v:\n%s", bad, err, out)
	}
	for _, want := range []finding{
		{Level: "ok", Check: "kubelet", Message: "--node-labels=from=kubeadm"},
		{Level: "ok", Check: "runtime", Message: cluster.Runtime.Name()},
		{Level: "ok", Check: "cgroups", Message: "cgroupfs"},
		{Level: "ok", Check: "cni"},
		{Level: "ok", Check: "version", Message: "the API server at v1."},
		{Level: "ok", Check: "kernel", Message: "iptables"},
		{"warn", "kubelet", "its next start", "restart the kubelet"},
		{"warn", "config", "OfTheDistribution", "remove the setting"},
		{"fail", "credentials", "endpointslices", "kubectl create clusterrole"},
		{"fail", "pods", f.NS + "/legacy: volume old is of kind flexVolume", "CSI"},
	} {
		if !slices.ContainsFunc(report.Findings, func(got finding) bool {
			return got.Level == want.Level && got.Check == want.Check && strings.Contains(got.Message, want.Message) && strings.Contains(got.Remedy, want.Remedy)
		}) {
			t.Errorf("no finding like %+v in:\n%s", want, out)
		}
	}
	if out, err := f.unchangedBy("install", asAdmin); err == nil || !strings.Contains(err.Error(), "not safe") {
		t.Errorf("install went on: %v\n%s", err, out)
	}
}

func TestDoctorFindsAKubeletThatHasNoUnit(t *testing.T) {
	f := begin(t)
	out, err := other.Run(f.Ctx, "env", "PATH=/usr/sbin", keelson, "doctor", "--no-proxy")
	f.Log(out)
	f.Must(err)
	f.contains(out, "the flags are those of process", "as "+other.Name, "It is safe")
}

func TestADryRunPrintsTheStepsAndChangesNothing(t *testing.T) {
	f := begin(t)
	out, err := f.unchangedBy("install", "--dry-run", asAdmin)
	f.Log(out)
	f.Must(err)
	f.contains(out, dropIn, "ExecStart="+keelson+" $KUBELET_KUBECONFIG_ARGS", "kubectl label node "+node.Name)
}

func TestKeelsonRefusesToRunBesideALiveKubelet(t *testing.T) {
	f := begin(t)
	const look = "stat -c '%n %i' /var/lib/kubelet/*/kubelet.sock /var/lib/kubelet/keelson* 2>&1; true"
	before := f.On(other, look)
	_, err := other.Run(f.Ctx, "timeout", "60", keelson, "--kubeconfig", lab.KubeletKubeconfig, "--config", lab.KubeletConfigFile)
	f.contains(fmt.Sprint(err), "a kubelet or another Keelson is running on /var/lib/kubelet")
	if after := f.On(other, look); after != before {
		t.Errorf("the root folder went from\n%s\nto\n%s", before, after)
	}
}

func TestInstallGoesBackIfKeelsonDoesNotComeUp(t *testing.T) {
	f := begin(t)
	before := f.Start(labtest.NewPod("bystander", node, labtest.Shell("app", labtest.Idle)))
	// Keelson ends at once in a mode that does not exist.
	out, err := f.run("install", asAdmin, "--force", "--proxy-mode=none")
	f.Log(out)
	f.contains(fmt.Sprint(err), "Wait for Keelson to be healthy", "the node is back on stock")
	f.contains(f.agent(), "/kubelet --kubeconfig")
	f.On(node, "test ! -e "+dropIn+" && test ! -e /etc/keelson/kube-proxy.yaml")
	f.Settle(node)
	f.AssertUndisturbed(before)
}
