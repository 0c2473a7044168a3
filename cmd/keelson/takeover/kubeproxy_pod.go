package takeover

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"keelson/internal/podspec"
	proxyconfig "keelson/network/proxy/config"
)

// kubeProxyPod finds the pod of a DaemonSet in kube-system.
func kubeProxyPod(pods []v1.Pod, daemonSet string) *v1.Pod {
	for i := range pods {
		owner := metav1.GetControllerOf(&pods[i])
		if pods[i].Namespace == metav1.NamespaceSystem && owner != nil && owner.Kind == "DaemonSet" && owner.Name == daemonSet {
			return &pods[i]
		}
	}
	return nil
}

// configOf returns the configuration that a kube-proxy pod runs with, from its flags and its volumes on disk.
func configOf(pod *v1.Pod, rootDir string) (*proxyconfig.Config, error) {
	for _, c := range pod.Spec.Containers {
		if !podspec.IsKubeProxy(c) {
			continue
		}
		args := slices.Concat(c.Command, c.Args)[1:]
		for i, arg := range args {
			if path, joined := strings.CutPrefix(arg, "--config="); joined || i > 0 && args[i-1] == "--config" {
				file, err := onHost(pod, c, rootDir, path)
				if err != nil {
					return nil, err
				}
				args[i] = strings.TrimSuffix(arg, path) + file
			}
		}
		command, err := proxyconfig.Parse(args)
		if err == nil && command.Config == nil {
			err = errors.New("its flags do not run a proxy")
		}
		if err != nil {
			return nil, fmt.Errorf("pod %s: %w", pod.Name, err)
		}
		return command.Config, nil
	}
	return nil, fmt.Errorf("pod %s: no container's command is kube-proxy itself", pod.Name)
}

// onHost returns where a container's file is on the node.
func onHost(pod *v1.Pod, c v1.Container, rootDir, path string) (found string, _ error) {
	longest := 0
	for _, mount := range c.VolumeMounts {
		inside, err := filepath.Rel(mount.MountPath, path)
		i := slices.IndexFunc(pod.Spec.Volumes, func(v v1.Volume) bool { return v.Name == mount.Name })
		if err != nil || !filepath.IsLocal(inside) || i < 0 || len(mount.MountPath) < longest {
			continue
		}
		switch volume := pod.Spec.Volumes[i]; {
		case volume.ConfigMap != nil:
			found = filepath.Join(configMapsDir(rootDir, pod), mount.Name, mount.SubPath, inside)
		case volume.HostPath != nil:
			found = filepath.Join(volume.HostPath.Path, mount.SubPath, inside)
		}
		longest = len(mount.MountPath)
	}
	if found == "" {
		return "", fmt.Errorf("pod %s: %s is in neither a ConfigMap nor a hostPath volume", pod.Name, path)
	}
	return found, nil
}

func configMapsDir(rootDir string, pod *v1.Pod) string {
	return filepath.Join(rootDir, "pods", string(pod.UID), "volumes/kubernetes.io~configmap")
}
