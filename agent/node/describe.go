package node

import (
	"maps"
	"runtime"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubeletapis "k8s.io/kubelet/pkg/apis"
)

const (
	attachDetachAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	providedIPAnnotation   = "alpha.kubernetes.io/provided-node-ip"
	uninitializedTaint     = "node.cloudprovider.kubernetes.io/uninitialized"
)

// newNode returns the Node to register, without its status.
func (s settings) newNode() *v1.Node {
	node := &v1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: s.cfg.NodeName, Labels: s.labels()},
		Spec:       v1.NodeSpec{ProviderID: s.cfg.ProviderID, Taints: slices.Clone(s.cfg.RegisterWithTaints)},
	}
	if s.cfg.ExternalCloudProvider {
		node.Spec.Taints = append(node.Spec.Taints, v1.Taint{Key: uninitializedTaint, Value: "true", Effect: v1.TaintEffectNoSchedule})
	}
	s.reconcile(node)
	return node
}

func (s settings) labels() map[string]string {
	labels := map[string]string{
		v1.LabelHostname: s.cfg.Hostname,
		v1.LabelOSStable: runtime.GOOS, kubeletapis.LabelOS: runtime.GOOS,
		v1.LabelArchStable: runtime.GOARCH, kubeletapis.LabelArch: runtime.GOARCH,
	}
	maps.Copy(labels, s.cfg.NodeLabels)
	return labels
}

// reconcile gives a Node that already exists the well-known labels and the
// annotation of this start. Its other labels and its taints are the cluster's by now.
func (s settings) reconcile(node *v1.Node) {
	labels := s.labels()
	for _, key := range kubeletapis.KubeletLabels() {
		if value, ok := labels[key]; ok {
			setOrRemove(&node.Labels, key, value)
		}
	}
	managed := ""
	if *s.cfg.EnableControllerAttachDetach {
		managed = "true"
	}
	setOrRemove(&node.Annotations, attachDetachAnnotation, managed)
}

// describe returns a copy of the Node that agrees with the facts. What others
// wrote stays, and so does what the node has not yet learned for itself.
func (s settings) describe(before *v1.Node, f facts, now time.Time) *v1.Node {
	node := before.DeepCopy()
	setOrRemove(&node.Labels, v1.LabelOSStable, runtime.GOOS)
	setOrRemove(&node.Labels, v1.LabelArchStable, runtime.GOARCH)
	provided := ""
	if s.cfg.ExternalCloudProvider {
		provided = strings.Join(statedIPs(s.cfg), ",")
	}
	setOrRemove(&node.Annotations, providedIPAnnotation, provided)

	status, m := &node.Status, f.machine
	status.Capacity = s.capacity(m, status.Capacity)
	status.Allocatable = s.allocatable(status.Capacity)
	f.describe(status)
	status.Addresses = s.addresses(status.Addresses, f.ips)
	status.Conditions = conditions(before, f, now)
	status.DeclaredFeatures = nil // a newer kubelet's, from before a takeover
	status.DaemonEndpoints.KubeletEndpoint.Port = s.cfg.Port
	status.NodeInfo = v1.NodeSystemInfo{
		MachineID: m.machineID, SystemUUID: m.systemUUID, BootID: m.bootID,
		KernelVersion: m.kernel, OSImage: m.osImage,
		OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH,
		KubeletVersion:          s.cfg.Version,
		ContainerRuntimeVersion: status.NodeInfo.ContainerRuntimeVersion,
	}
	if m.swap > 0 {
		status.NodeInfo.Swap = &v1.NodeSwapStatus{Capacity: &m.swap}
	}
	if f.images != nil {
		status.Images = f.images
	}
	if f.runtime.seen {
		f.runtime.describe(status)
	}
	return node
}

// setOrRemove sets a key, or removes it if the value is empty.
func setOrRemove(m *map[string]string, key, value string) {
	switch {
	case value == "":
		delete(*m, key)
	case *m == nil:
		*m = map[string]string{key: value}
	default:
		(*m)[key] = value
	}
}
