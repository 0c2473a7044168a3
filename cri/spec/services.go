package spec

import (
	"cmp"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// serviceVariables describes the API server's Service and, unless the pod opts
// out, the Services of its namespace, which win over it.
func serviceVariables(pod *v1.Pod, services []*v1.Service) map[string]string {
	links := ptr.Deref(pod.Spec.EnableServiceLinks, v1.DefaultEnableServiceLinks)
	visible := map[string]*v1.Service{}
	for _, service := range services {
		if ip := service.Spec.ClusterIP; ip == "" || ip == v1.ClusterIPNone {
			continue
		}
		local := links && service.Namespace == pod.Namespace
		apiServer := service.Namespace == v1.NamespaceDefault && service.Name == "kubernetes"
		if local || apiServer && visible[service.Name] == nil {
			visible[service.Name] = service
		}
	}
	vars := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(visible)) {
		describeService(vars, visible[name])
	}
	return vars
}

// describeService adds Kubernetes' own variables and those that Docker links had.
func describeService(vars map[string]string, service *v1.Service) {
	prefix, ip := variableName(service.Name), service.Spec.ClusterIP
	vars[prefix+"_SERVICE_HOST"] = ip
	for i, port := range service.Spec.Ports {
		number, protocol := strconv.Itoa(int(port.Port)), string(cmp.Or(port.Protocol, v1.ProtocolTCP))
		scheme := strings.ToLower(protocol)
		url := scheme + "://" + net.JoinHostPort(ip, number)
		if i == 0 {
			vars[prefix+"_SERVICE_PORT"] = number
			vars[prefix+"_PORT"] = url
		}
		if port.Name != "" {
			vars[prefix+"_SERVICE_PORT_"+variableName(port.Name)] = number
		}
		link := prefix + "_PORT_" + number + "_" + protocol
		vars[link] = url
		vars[link+"_PROTO"] = scheme
		vars[link+"_PORT"] = number
		vars[link+"_ADDR"] = ip
	}
}

func variableName(name string) string {
	return strings.ToUpper(strings.ReplaceAll(name, "-", "_"))
}
