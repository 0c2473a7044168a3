package podresources

import (
	"context"

	alpha "k8s.io/kubelet/pkg/apis/podresources/v1alpha1"
)

// An alphaServer serves v1alpha1, which has only List, and only the plugin devices of app containers.
type alphaServer struct {
	alpha.UnimplementedPodResourcesListerServer
	server *Server
}

func (a alphaServer) List(context.Context, *alpha.ListPodResourcesRequest) (*alpha.ListPodResourcesResponse, error) {
	if err := a.server.admit("v1alpha1"); err != nil {
		return nil, err
	}
	reply, sources := &alpha.ListPodResourcesResponse{}, a.server.sources
	for _, pod := range sources.Pods.Active() {
		described := &alpha.PodResources{Namespace: pod.Namespace, Name: pod.Name}
		for _, c := range pod.Spec.Containers {
			item := &alpha.ContainerResources{Name: c.Name}
			for _, d := range sources.Devices.Held(pod.UID, &c) {
				item.Devices = append(item.Devices, &alpha.ContainerDevices{ResourceName: d.ResourceName, DeviceIds: d.DeviceIds})
			}
			described.Containers = append(described.Containers, item)
		}
		reply.PodResources = append(reply.PodResources, described)
	}
	return reply, nil
}
