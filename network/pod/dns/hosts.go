package dns

import (
	"cmp"
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"keelson/internal/textfile"
)

// Programs recognise a managed file by its first line.
const (
	hostNetworkHeader = "# Kubernetes-managed hosts file (host network).\n"
	podNetworkHeader  = "# Kubernetes-managed hosts file.\n" +
		"127.0.0.1\tlocalhost\n" +
		"::1\tlocalhost ip6-localhost ip6-loopback\n" +
		"fe00::0\tip6-localnet\n" +
		"fe00::0\tip6-mcastprefix\n" +
		"fe00::1\tip6-allnodes\n" +
		"fe00::2\tip6-allrouters\n"
)

// Hosts returns the contents of a pod's /etc/hosts: its own addresses, or the
// node's file for a pod on the host network, and then its aliases.
func Hosts(pod *v1.Pod, podIPs []string, clusterDomain string) ([]byte, error) {
	if pod.Spec.HostNetwork {
		return nodeHosts("/etc/hosts", pod.Spec.HostAliases)
	}
	names, domain, err := Hostname(pod, clusterDomain)
	if err != nil {
		return nil, err
	}
	if domain != "" {
		names = names + "." + domain + "\t" + names
	}
	file := []byte(podNetworkHeader)
	for _, ip := range podIPs {
		file = fmt.Appendf(file, "%s\t%s\n", ip, names)
	}
	return appendAliases(file, pod.Spec.HostAliases)
}

func nodeHosts(path string, aliases []v1.HostAlias) ([]byte, error) {
	own, err := textfile.Read(path, maxFileSize)
	if err != nil {
		return nil, fmt.Errorf("read the node's hosts file: %w", err)
	}
	return appendAliases(append([]byte(hostNetworkHeader), own...), aliases)
}

func appendAliases(file []byte, aliases []v1.HostAlias) ([]byte, error) {
	if len(aliases) > 0 {
		file = append(file, "\n# Entries added by HostAliases.\n"...)
	}
	for i, alias := range aliases {
		if err := checkWords(fmt.Sprintf("hostAliases[%d]", i), append([]string{alias.IP}, alias.Hostnames...)...); err != nil {
			return nil, err
		}
		file = fmt.Appendf(file, "%s\t%s\n", alias.IP, strings.Join(alias.Hostnames, "\t"))
	}
	return file, nil
}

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
		// The event has stock's words.
		return "", fmt.Errorf("failed to construct FQDN from pod hostname and cluster domain, FQDN %s is too long (%d characters is the max, %d characters requested)",
			fqdn, maxKernelHostname, len(fqdn))
	}
	return fqdn, nil
}

// shorten cuts a name to the length of a DNS label, which must end in a letter or digit.
func shorten(name string) string {
	return strings.TrimRight(name[:min(len(name), validation.DNS1123LabelMaxLength)], "-.")
}

func checkLabel(field, label string) error {
	if problems := validation.IsDNS1123Label(label); label != "" && len(problems) > 0 {
		return fmt.Errorf("%s %q is not a valid DNS label: %s", field, label, strings.Join(problems, "; "))
	}
	return nil
}
