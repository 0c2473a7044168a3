package dns

import (
	"fmt"
	"strings"

	v1 "k8s.io/api/core/v1"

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
