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

// reconcile sets the well-known labels and the attach-detach annotation on an existing Node. As in stock, its other
// labels and its taints are set only at registration.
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

// desiredNode returns a copy of the Node with the local state applied, like stock's node status setters. It keeps the
// fields of other writers, and those for which there is no local value yet.
func (s settings) desiredNode(before *v1.Node, local localState, now time.Time) *v1.Node {
	node := before.DeepCopy()
	setOrRemove(&node.Labels, v1.LabelOSStable, runtime.GOOS)
	setOrRemove(&node.Labels, v1.LabelArchStable, runtime.GOARCH)
	provided := ""
	if s.cfg.ExternalCloudProvider {
		provided = strings.Join(configuredIPs(s.cfg), ",")
	}
	setOrRemove(&node.Annotations, providedIPAnnotation, provided)

	status, m := &node.Status, local.machine
	status.Capacity = s.capacity(m, status.Capacity)
	status.Allocatable = s.allocatable(status.Capacity)
	for name, amount := range local.deviceCapacity {
		status.Capacity[name], status.Allocatable[name] = amount, count(0)
		if healthy, listed := local.deviceAllocatable[name]; listed {
			status.Allocatable[name] = healthy
		}
	}
	if local.volumesInUse != nil {
		status.VolumesInUse = local.volumesInUse
	}
	status.Addresses = s.addresses(status.Addresses, local.ips)
	status.Conditions = conditions(before, local, now)
	status.DeclaredFeatures = local.features
	status.DaemonEndpoints.KubeletEndpoint.Port = s.cfg.Port
	status.NodeInfo = v1.NodeSystemInfo{
		MachineID: m.machineID, SystemUUID: m.systemUUID, BootID: m.bootID,
		KernelVersion: m.kernel, OSImage: m.osImage,
		OperatingSystem: runtime.GOOS, Architecture: runtime.GOARCH,
		KubeletVersion:          local.version,
		ContainerRuntimeVersion: status.NodeInfo.ContainerRuntimeVersion,
	}
	if m.swap > 0 {
		status.NodeInfo.Swap = &v1.NodeSwapStatus{Capacity: &m.swap}
	}
	if s.cfg.Gates.On("KubeletInUserNamespace") {
		status.NodeInfo.RunningInUserNamespace = &m.inUserNamespace
	}
	if local.images != nil {
		status.Images = local.images
	}
	if local.runtime.seen {
		local.runtime.setStatus(status)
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
