package volumes

import (
	"cmp"
	"io/fs"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"keelson/internal/podspec"
)

// tokenFile returns the file of a token, a pod certificate or a trust bundle. Its mode is 0600 if the pod has an
// fsGroup, or one user for all containers.
func tokenFile(pod *v1.Pod, volume, token string, mode fs.FileMode) file {
	if owner := tokenOwner(pod); owner != nil || fsGroup(pod) != nil {
		return file{text: token, mode: 0o600, owner: owner}
	}
	return file{text: token, mode: mode, owner: soleUserWithoutAccess(pod, volume, mode)}
}

// tokenOwner returns the user that every container of a pod is set to run as, or nil. Ephemeral
// containers do not count: they come later, and must not take the token from those that run.
func tokenOwner(pod *v1.Pod) *int64 {
	var sole *int64
	for c, role := range podspec.Containers(pod) {
		if role == podspec.Ephemeral {
			continue
		}
		user, _ := runAs(pod, c)
		if user == nil || sole != nil && *sole != *user {
			return nil
		}
		sole = user
	}
	return sole
}

// soleUserWithoutAccess returns the only non-root user that mounts a volume, if that user could not read a
// file that root owns with this mode. Otherwise it returns nil. Root can read the file whoever owns it.
func soleUserWithoutAccess(pod *v1.Pod, volume string, mode fs.FileMode) *int64 {
	var sole *int64
	lockedOut := false
	for c, role := range podspec.Containers(pod) {
		if role == podspec.Ephemeral || !slices.ContainsFunc(c.VolumeMounts, func(m v1.VolumeMount) bool { return m.Name == volume }) {
			continue
		}
		user, group := runAs(pod, c)
		if ptr.Deref(user, 0) == 0 {
			// Root without DAC_OVERRIDE would lose access to the token. That is accepted only for an init
			// container, which soon exits.
			if role != podspec.Init && obeysFileModes(c) {
				return nil
			}
			continue
		}
		if sole != nil && *sole != *user {
			return nil
		}
		// Without a runAsGroup, the group is root's unless the image names another.
		inRootGroup := ptr.Deref(group, 0) == 0 || slices.Contains(securityOf(pod).SupplementalGroups, 0)
		reads := mode&0o004 != 0 || inRootGroup && mode&0o040 != 0
		sole, lockedOut = user, lockedOut || !reads
	}
	if !lockedOut {
		return nil
	}
	return sole
}

// obeysFileModes reports whether a container drops DAC_OVERRIDE, so that root in it cannot read other users' files.
func obeysFileModes(c *v1.Container) bool {
	security := c.SecurityContext
	if security == nil || security.Capabilities == nil || ptr.Deref(security.Privileged, false) {
		return false
	}
	overrides := func(name v1.Capability) bool {
		return strings.EqualFold(string(name), "ALL") || strings.EqualFold(string(name), "DAC_OVERRIDE")
	}
	return slices.ContainsFunc(security.Capabilities.Drop, overrides) && !slices.ContainsFunc(security.Capabilities.Add, overrides)
}

// runAs returns the user and group that the spec gives a container. Each is nil if it is left to the image.
func runAs(pod *v1.Pod, c *v1.Container) (user, group *int64) {
	own, shared := ptr.Deref(c.SecurityContext, v1.SecurityContext{}), securityOf(pod)
	return cmp.Or(own.RunAsUser, shared.RunAsUser), cmp.Or(own.RunAsGroup, shared.RunAsGroup)
}
