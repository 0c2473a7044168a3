package spec

import (
	"fmt"
	"path"
	"slices"

	"google.golang.org/protobuf/proto"
	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"
)

const etcHosts = "/etc/hosts"

// RecursiveReadOnly resolves a mount's recursiveReadOnly mode for a runtime handler. Without the handler's
// support, IfPossible is false and Enabled is an error.
func RecursiveReadOnly(node Node, handler string, m *v1.VolumeMount) (bool, error) {
	mode := ptr.Deref(m.RecursiveReadOnly, v1.RecursiveReadOnlyDisabled)
	if mode == v1.RecursiveReadOnlyDisabled {
		return false, nil
	}
	supported := slices.ContainsFunc(node.Handlers, func(h *rt.RuntimeHandler) bool {
		return h.GetName() == handler && h.GetFeatures().GetRecursiveReadOnlyMounts()
	})
	var reason string
	switch propagation := ptr.Deref(m.MountPropagation, v1.MountPropagationNone); {
	case !m.ReadOnly:
		reason = "not read-only"
	case propagation != v1.MountPropagationNone:
		reason = fmt.Sprintf("not compatible with propagation %q", propagation)
	case supported || mode == v1.RecursiveReadOnlyIfPossible:
		return supported, nil
	default:
		reason = "not supported by the runtime"
	}
	return false, fmt.Errorf("volume %q requested recursive read-only mode, but it is %s", m.Name, reason)
}

// containerMounts returns the volume mounts, then the hosts file, then the termination log.
func containerMounts(node Node, p Pod, in Instance) ([]*rt.Mount, error) {
	c := in.Container
	recursive := make(map[string]bool, len(c.VolumeMounts))
	ownHosts := false
	for i := range c.VolumeMounts {
		m := &c.VolumeMounts[i]
		enabled, err := RecursiveReadOnly(node, p.Handler, m)
		if err != nil {
			return nil, fmt.Errorf("failed to resolve recursive read-only mode: %w", err)
		}
		target := path.Join("/", m.MountPath)
		recursive[target] = enabled
		ownHosts = ownHosts || target == etcHosts
	}

	mounts := make([]*rt.Mount, 0, len(in.Mounts)+2)
	for _, given := range in.Mounts {
		m := proto.CloneOf(given)
		m.RecursiveReadOnly = recursive[path.Join("/", m.ContainerPath)]
		mounts = append(mounts, m)
	}
	if in.HostsFile != "" && !ownHosts {
		mounts = append(mounts, &rt.Mount{HostPath: in.HostsFile, ContainerPath: etcHosts, SelinuxRelabel: true})
	}
	if in.TerminationLog != "" && c.TerminationMessagePath != "" {
		mounts = append(mounts, &rt.Mount{HostPath: in.TerminationLog, ContainerPath: c.TerminationMessagePath, SelinuxRelabel: true})
	}
	for _, m := range mounts {
		if !path.IsAbs(m.ContainerPath) {
			m.ContainerPath = "/" + m.ContainerPath
		}
		m.SelinuxRelabel = m.SelinuxRelabel && node.Host.SELinux
		m.UidMappings, m.GidMappings = p.UserNamespace.GetUids(), p.UserNamespace.GetGids()
	}
	return mounts, nil
}
