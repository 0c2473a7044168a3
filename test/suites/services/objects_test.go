package services

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/harness/traffic"
)

const (
	namespace = metav1.NamespaceDefault
	// A Service has the same ports for TCP and UDP.
	servicePort, podPort = 80, labtest.PeerPort
)

func peerSpec(node *lab.Node, args ...string) v1.PodSpec {
	return v1.PodSpec{
		NodeName: node.Name, AutomountServiceAccountToken: new(false),
		Containers: []v1.Container{{
			Name: "peer", Image: "registry.lab/" + labtest.PeerImage, Args: args,
			ReadinessProbe: &v1.Probe{PeriodSeconds: 1, TimeoutSeconds: 10, ProbeHandler: v1.ProbeHandler{
				TCPSocket: &v1.TCPSocketAction{Port: intstr.FromInt32(podPort)},
			}},
		}},
	}
}

// deleteAtEnd takes a client's Delete method.
func (f *fixture) deleteAtEnd(remove func(context.Context, string, metav1.DeleteOptions) error, name string) {
	f.Cleanup(func() {
		if err := remove(f.Ctx, name, *metav1.NewDeleteOptions(0)); !apierrors.IsNotFound(err) {
			f.Must(err)
		}
	})
}

// startPeers starts a pod with these arguments on each node, and returns them once they are Ready.
func (f *fixture) startPeers(nodes []*lab.Node, args ...string) []*v1.Pod {
	f.Helper()
	return f.startAnnotatedPeers(nodes, nil, args...)
}

func (f *fixture) startAnnotatedPeers(nodes []*lab.Node, annotations map[string]string, args ...string) []*v1.Pod {
	f.Helper()
	api := f.Pods
	var pods []*v1.Pod
	for _, node := range nodes {
		meta := metav1.ObjectMeta{GenerateName: args[0] + "-" + node.Name + "-", Annotations: annotations}
		pod, err := api.Create(f.Ctx, &v1.Pod{ObjectMeta: meta, Spec: peerSpec(node, args...)}, metav1.CreateOptions{})
		f.Must(err)
		f.deleteAtEnd(api.Delete, pod.Name)
		pods = append(pods, pod)
	}
	for i, pod := range pods {
		f.eventually(pod.Name+" to be Ready", func() (err error) {
			pods[i], err = api.Get(f.Ctx, pod.Name, metav1.GetOptions{})
			f.Must(err)
			return labtest.Want(labtest.IsReady(pods[i]) && pods[i].Status.PodIP != "", "its status is %+v", pods[i].Status)
		})
	}
	return pods
}

func (f *fixture) startBackends(nodes ...*lab.Node) []*v1.Pod {
	f.Helper()
	return f.startPeers(nodes, "serve")
}

// A service is a NodePort Service for TCP and UDP.
type service struct {
	name, clusterIP string
	nodePort        int32
}

func (s service) inside() string { return fmt.Sprint(s.clusterIP, ":", servicePort) }

func (s service) outside(node *lab.Node) string { return fmt.Sprint(node.IP, ":", s.nodePort) }

// create makes a Service. The API server chooses what s leaves empty.
func (f *fixture) create(s service, selector map[string]string) service {
	f.Helper()
	api, target := cluster.Client.CoreV1().Services(namespace), intstr.FromInt32(podPort)
	made, err := api.Create(f.Ctx, &v1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: s.name, GenerateName: "service-"},
		Spec: v1.ServiceSpec{Type: v1.ServiceTypeNodePort, ClusterIP: s.clusterIP, Selector: selector, Ports: []v1.ServicePort{
			{Name: "tcp", Protocol: v1.ProtocolTCP, Port: servicePort, TargetPort: target, NodePort: s.nodePort},
			{Name: "udp", Protocol: v1.ProtocolUDP, Port: servicePort, TargetPort: target, NodePort: s.nodePort},
		}},
	}, metav1.CreateOptions{})
	f.Must(err)
	f.deleteAtEnd(api.Delete, made.Name)
	tcp, udp := made.Spec.Ports[0].NodePort, made.Spec.Ports[1].NodePort
	f.Must(labtest.Want(tcp == udp, "the API server gave one port two node ports, %d and %d", tcp, udp))
	return service{made.Name, made.Spec.ClusterIP, tcp}
}

// point makes these pods the endpoints of a Service that has no selector.
func (f *fixture) point(s service, backends ...*v1.Pod) {
	f.Helper()
	slice := &discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Name: s.name, Labels: map[string]string{discoveryv1.LabelServiceName: s.name}},
		AddressType: discoveryv1.AddressTypeIPv4,
		Ports: []discoveryv1.EndpointPort{
			{Name: new("tcp"), Protocol: new(v1.ProtocolTCP), Port: new(int32(podPort))},
			{Name: new("udp"), Protocol: new(v1.ProtocolUDP), Port: new(int32(podPort))},
		},
	}
	for _, pod := range backends {
		slice.Endpoints = append(slice.Endpoints, discoveryv1.Endpoint{Addresses: []string{pod.Status.PodIP}, NodeName: &pod.Spec.NodeName})
	}
	api := cluster.Client.DiscoveryV1().EndpointSlices(namespace)
	_, err := api.Create(f.Ctx, slice, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = api.Update(f.Ctx, slice, metav1.UpdateOptions{})
	} else {
		f.deleteAtEnd(api.Delete, s.name)
	}
	f.Must(err)
}

// expose makes a Service with these endpoints.
func (f *fixture) expose(backends ...*v1.Pod) service {
	f.Helper()
	s := f.create(service{}, nil)
	f.point(s, backends...)
	return s
}

// answers returns a check that requests from outside to a node reach these backends, all and only.
func (f *fixture) answers(s service, node *lab.Node, backends ...*v1.Pod) func() error {
	return func() error {
		silent := map[string]bool{}
		for _, pod := range backends {
			silent[pod.Name] = true
		}
		// So many requests miss one of two backends once in a billion times.
		for range 30 {
			ctx, cancel := context.WithTimeout(f.Ctx, 5*time.Second)
			name, err := traffic.Ask(ctx, cluster.Hub.Dial, s.outside(node))
			cancel()
			if err != nil {
				return err
			}
			if !isAmong(name, backends) {
				return fmt.Errorf("%q answered", name)
			}
			delete(silent, name)
		}
		return labtest.Want(len(silent) == 0, "%q never answered", slices.Sorted(maps.Keys(silent)))
	}
}

func (f *fixture) awaitServed(s service, node *lab.Node, backends ...*v1.Pod) {
	f.Helper()
	f.eventually(node.Name+" to serve the Service", f.answers(s, node, backends...))
}

func isAmong(name string, pods []*v1.Pod) bool {
	return slices.ContainsFunc(pods, func(pod *v1.Pod) bool { return pod.Name == name })
}

func (f *fixture) assertNeverRestarted(pod *v1.Pod) {
	f.Helper()
	now, err := f.Pods.Get(f.Ctx, pod.Name, metav1.GetOptions{})
	f.Must(err)
	for _, status := range now.Status.ContainerStatuses {
		f.Must(labtest.Want(status.RestartCount == 0, "pod %s was restarted", pod.Name))
	}
}
