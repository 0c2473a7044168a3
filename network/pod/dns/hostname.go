package dns

import (
	"cmp"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"
)

// maxKernelHostname is Linux's HOST_NAME_MAX.
const maxKernelHostname = 64

// Hostname returns a pod's short name, and its domain if it has a subdomain.
func Hostname(pod *v1.Pod, clusterDomain string) (hostname, domain string, err error) {
	if override := pod.Spec.HostnameOverride; override != nil {
		if problems := validation.IsDNS1123Subdomain(*override); len(problems) > 0 {
			return "", "", fmt.Errorf("spec.hostnameOverride %q: %s", *override, strings.Join(problems, "; "))
		}
		return shorten(*override), "", nil
	}
	if err := cmp.Or(
		checkLabel("spec.hostname", pod.Spec.Hostname),
		checkLabel("spec.subdomain", pod.Spec.Subdomain),
		checkWords("metadata", pod.Name, pod.Namespace),
	); err != nil {
		return "", "", err
	}
	if pod.Spec.Subdomain != "" {
		domain = pod.Spec.Subdomain + "." + pod.Namespace + ".svc." + clusterDomain
	}
	return shorten(cmp.Or(pod.Spec.Hostname, pod.Name)), domain, nil
}

// KernelHostname returns what uname reports in the pod.
func KernelHostname(pod *v1.Pod, clusterDomain string) (string, error) {
	hostname, domain, err := Hostname(pod, clusterDomain)
	// A pod on the host network shares the node's name, so its own need not fit.
	if err != nil || domain == "" || pod.Spec.HostNetwork || !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) {
		return hostname, err
	}
	fqdn := hostname + "." + domain
	if len(fqdn) > maxKernelHostname {
		return "", fmt.Errorf("setHostnameAsFQDN: FQDN %s is too long (%d characters is the max, %d characters requested)", fqdn, maxKernelHostname, len(fqdn))
	}
	return fqdn, nil
}

// shorten cuts a name to the length of a DNS label, which must end in a letter or digit.
func shorten(name string) string {
	return strings.TrimRight(name[:min(len(name), validation.DNS1123LabelMaxLength)], "-.")
}

func checkLabel(field, label string) error {
	if label == "" {
		return nil
	}
	if problems := validation.IsDNS1123Label(label); len(problems) > 0 {
		return fmt.Errorf("%s %q is not a valid DNS label: %s", field, label, strings.Join(problems, "; "))
	}
	return nil
}
