package spec

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"
)

// AppArmor's notation from before it had fields, used in annotations and by older runtimes.
const (
	appArmorAnnotation     = "container.apparmor.security.beta.kubernetes.io/"
	appArmorRuntimeDefault = "runtime/default"
	appArmorUnconfined     = "unconfined"
	appArmorLocalhost      = "localhost/"
)

func seccompProfile(node Node, profile *v1.SeccompProfile) (*rt.SecurityProfile, error) {
	if profile == nil {
		profile = &v1.SeccompProfile{Type: v1.SeccompProfileTypeUnconfined}
		if node.SeccompDefault {
			profile.Type = v1.SeccompProfileTypeRuntimeDefault
		}
	}
	switch profile.Type {
	case v1.SeccompProfileTypeUnconfined:
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Unconfined}, nil
	case v1.SeccompProfileTypeRuntimeDefault:
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_RuntimeDefault}, nil
	case v1.SeccompProfileTypeLocalhost:
		dir, name := filepath.Join(node.RootDir, "seccomp"), ptr.Deref(profile.LocalhostProfile, "")
		if !filepath.IsLocal(name) {
			return nil, fmt.Errorf("seccompProfile.localhostProfile %q must name a file under %s", name, dir)
		}
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Localhost, LocalhostRef: filepath.Join(dir, name)}, nil
	default:
		return nil, fmt.Errorf("unknown seccompProfile.type %q", profile.Type)
	}
}

// appArmorProfile returns a profile in both of CRI's notations. Nil leaves the choice to the runtime.
func appArmorProfile(profile *v1.AppArmorProfile) (*rt.SecurityProfile, string, error) {
	if profile == nil {
		return nil, "", nil
	}
	switch profile.Type {
	case v1.AppArmorProfileTypeUnconfined:
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Unconfined}, appArmorUnconfined, nil
	case v1.AppArmorProfileTypeRuntimeDefault:
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_RuntimeDefault}, appArmorRuntimeDefault, nil
	case v1.AppArmorProfileTypeLocalhost:
		name := ptr.Deref(profile.LocalhostProfile, "")
		if name == "" {
			return nil, "", errors.New("appArmorProfile.localhostProfile must be set when the type is Localhost")
		}
		return &rt.SecurityProfile{ProfileType: rt.SecurityProfile_Localhost, LocalhostRef: name}, appArmorLocalhost + name, nil
	default:
		return nil, "", fmt.Errorf("unknown appArmorProfile.type %q", profile.Type)
	}
}

func annotatedAppArmor(pod *v1.Pod, containerName string) *v1.AppArmorProfile {
	value := pod.Annotations[appArmorAnnotation+containerName]
	switch name, local := strings.CutPrefix(value, appArmorLocalhost); {
	case local:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeLocalhost, LocalhostProfile: &name}
	case value == appArmorRuntimeDefault:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeRuntimeDefault}
	case value == appArmorUnconfined:
		return &v1.AppArmorProfile{Type: v1.AppArmorProfileTypeUnconfined}
	}
	return nil
}
