package kubeadm

import (
	_ "embed"
	"fmt"
	"path"
	"strings"

	"keelson/test/harness/lab/registry"
)

// PodSubnet is apart from the lab's own, to which its hosts have routes.
const PodSubnet = "10.200.0.0/16"

const patchFolder = "/etc/kubeadm/patches"

//go:embed files/Corefile
var corefile string

// Settings are what differs between the places where kubeadm runs. Each is YAML.
type Settings struct {
	Init    string // further fields of the InitConfiguration
	Upgrade string // further fields of the UpgradeConfiguration's apply, on one line
	Kubelet string // the fields of the KubeletConfiguration
	// Further extraArgs of the control plane's components, each with a comma after it.
	Etcd, APIServer, Controllers, Scheduler string
}

const timeouts = "timeouts: {controlPlaneComponentHealthCheck: %[1]s, kubeletHealthCheck: %[1]s, kubernetesAPICall: %[1]s, etcdAPICall: %[1]s, upgradeManifests: %[1]s}"

func (c *Cluster) initConfig() string {
	return fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: %[1]s}
patches: {directory: %[2]s}
%[3]s
%[4]s
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v%[5]s
controlPlaneEndpoint: %[1]s:6443
networking: {podSubnet: %[6]s, serviceSubnet: 10.96.0.0/16}
etcd: {local: {extraArgs: [%[9]s {name: unsafe-no-fsync, value: "true"}]}}
apiServer: {extraArgs: [%[10]s]}
controllerManager: {extraArgs: [%[7]s {name: node-monitor-grace-period, value: 10m}]}
scheduler: {extraArgs: [%[11]s]}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
%[8]s
`, c.First.IP, patchFolder, fmt.Sprintf(timeouts, c.WaitTimeout), c.Settings.Init, c.release.Version, PodSubnet,
		c.Settings.Controllers, c.Settings.Kubelet, c.Settings.Etcd, c.Settings.APIServer, c.Settings.Scheduler)
}

func (c *Cluster) upgradeConfig() string {
	return fmt.Sprintf(`apiVersion: kubeadm.k8s.io/v1beta4
kind: UpgradeConfiguration
apply: {kubernetesVersion: v%s, forceUpgrade: true, etcdUpgrade: false, certificateRenewal: false, patches: {directory: %s}, %s}
%s
`, c.release.Version, patchFolder, c.Settings.Upgrade, fmt.Sprintf(timeouts, c.WaitTimeout))
}

func controlPlane() []string {
	return []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"}
}

// patches keep a slow machine from failing probes, and spare it the work of frequent ones.
func patches() map[string]string {
	const liveness = "livenessProbe: {periodSeconds: 60, timeoutSeconds: 60, failureThreshold: 30}"
	const startup = "startupProbe: {initialDelaySeconds: 0, periodSeconds: 5, timeoutSeconds: 60, failureThreshold: 600}"
	const readiness = "readinessProbe: {periodSeconds: 10, timeoutSeconds: 60}"
	all := map[string]string{
		"corednsdeployment": fmt.Sprintf("spec: {replicas: 1, template: {spec: {containers: [{name: coredns, %s, %s}]}}}", liveness, readiness),
	}
	for _, name := range controlPlane() {
		probes := liveness + ", " + startup
		if name != "kube-controller-manager" { // it has no readiness probe
			probes += ", " + readiness
		}
		all[name] = fmt.Sprintf("spec: {containers: [{name: %s, %s}]}", name, probes)
	}
	return all
}

// pushImages gives the lab's registry its real programs, under the names that kubeadm asks for.
func (c *Cluster) pushImages() {
	list, err := c.Lab.Hub.Run(c.Context(), c.release.Find("kubeadm"), "config", "images", "list", "--kubernetes-version", "v"+c.release.Version)
	c.Must(err)
	for _, image := range strings.Fields(list) {
		_, name, _ := strings.Cut(image, "/")
		program, _, _ := strings.Cut(path.Base(name), ":")
		if program == "pause" || program == "kube-proxy" {
			continue // the lab has the one, and nothing may run the other
		}
		layer := registry.Layer{"usr/local/bin/" + program: {Source: c.release.Find(program)}}
		var config registry.Config
		if program == "coredns" {
			layer["Corefile"] = registry.File{Text: corefile, Mode: 0o644}
			config.Entrypoint = []string{"sh", "-c", "exec coredns -conf /Corefile"}
		}
		_, err := c.Lab.PushImage(name, config, layer)
		c.Must(err)
	}
}
