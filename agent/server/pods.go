package server

import (
	"errors"
	"fmt"
	"net/http"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubelettypes "k8s.io/kubelet/pkg/types"
)

var errNoContainer = errors.New("container not found")

func newPodList() *v1.PodList {
	return &v1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: []v1.Pod{}}
}

func (s *Server) listPods(w http.ResponseWriter, _ *http.Request) error {
	list := newPodList()
	for _, pod := range s.Pods.Pods() {
		list.Items = append(list.Items, *pod)
	}
	return writeJSON(w, list)
}

// runningPods lists the pods that the runtime is running, whether or not they are desired.
func (s *Server) runningPods(w http.ResponseWriter, r *http.Request) error {
	sandboxes, err := s.Runtime.ListPodSandbox(r.Context(), &rt.ListPodSandboxRequest{
		Filter: &rt.PodSandboxFilter{State: &rt.PodSandboxStateValue{State: rt.PodSandboxState_SANDBOX_READY}},
	})
	if err != nil {
		return fmt.Errorf("list sandboxes: %w", err)
	}
	containers, err := s.runningContainers(r, nil)
	if err != nil {
		return err
	}
	list, indexByUID := newPodList(), map[string]int{}
	podOf := func(namespace, name, uid string) *v1.Pod {
		if _, ok := indexByUID[uid]; !ok {
			indexByUID[uid] = len(list.Items)
			list.Items = append(list.Items, v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, UID: types.UID(uid)}})
		}
		return &list.Items[indexByUID[uid]]
	}
	for _, sandbox := range sandboxes.Items {
		podOf(sandbox.Metadata.GetNamespace(), sandbox.Metadata.GetName(), sandbox.Metadata.GetUid())
	}
	for _, c := range containers {
		if uid := c.Labels[kubelettypes.KubernetesPodUIDLabel]; uid != "" {
			pod := podOf(c.Labels[kubelettypes.KubernetesPodNamespaceLabel], c.Labels[kubelettypes.KubernetesPodNameLabel], uid)
			pod.Spec.Containers = append(pod.Spec.Containers, v1.Container{Name: c.Metadata.GetName(), Image: c.Image.GetImage()})
		}
	}
	return writeJSON(w, list)
}

func (s *Server) runningContainers(r *http.Request, labels map[string]string) ([]*rt.Container, error) {
	reply, err := s.Runtime.ListContainers(r.Context(), &rt.ListContainersRequest{
		Filter: &rt.ContainerFilter{State: &rt.ContainerStateValue{State: rt.ContainerState_CONTAINER_RUNNING}, LabelSelector: labels},
	})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	return reply.Containers, nil
}

// podInPath returns the pod that the request's path names.
func (s *Server) podInPath(r *http.Request) (*v1.Pod, error) {
	pod, ok := s.Pods.Pod(r.PathValue("namespace"), r.PathValue("pod"))
	if uid := r.PathValue("uid"); !ok || uid != "" && uid != string(pod.UID) {
		return nil, statusErrorf(http.StatusNotFound, "pod %q does not exist", r.PathValue("pod"))
	}
	return pod, nil
}

// containerInPath returns the ID of the running container that the request's path names. It asks the runtime, because
// the pod's status does not show a container while its postStart hook runs.
func (s *Server) containerInPath(r *http.Request, pod *v1.Pod) (string, error) {
	name := r.PathValue("container")
	found, err := s.runningContainers(r, map[string]string{
		kubelettypes.KubernetesPodUIDLabel:        string(pod.UID),
		kubelettypes.KubernetesContainerNameLabel: name,
	})
	if err != nil {
		return "", err
	}
	if len(found) == 0 {
		return "", fmt.Errorf("%w (%q)", errNoContainer, name)
	}
	return found[0].Id, nil
}
