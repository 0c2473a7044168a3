package takeover

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/cri/spec"
	"keelson/internal/podspec"
	proxyconfig "keelson/network/proxy/config"
)

// originPrefix starts the line that records which kube-proxy configuration the file was copied from. It tells an edit
// of the copy from a change in the original.
const originPrefix = "# kube-proxy's configuration was: "

// proxyText returns the proxy half's file. kube-proxy's credentials end with its pod, so the node's are used.
func proxyText(cfg *proxyconfig.Config, origin string) (string, error) {
	source := cfg.InEffect(cfg.Mode)
	source.ClientConnection.Kubeconfig, source.HostnameOverride = "", ""
	text, err := yaml.Marshal(source)
	return "# Copied from kube-proxy by \"keelson install\", which copies it again if that has changed.\n" + originPrefix + origin + "\n" + string(text), err
}

// originOf returns the mode and a hash of kube-proxy's configuration.
func originOf(cfg *proxyconfig.Config) string {
	text, _ := proxyText(cfg, "") // unitSteps reports the same error
	return fmt.Sprintf("%s %.8x", cfg.Mode, sha256.Sum256([]byte(text)))
}

// kubeProxyConfig returns the configuration that a new pod of the DaemonSet would have on a node.
func (a *apiClient) kubeProxyConfig(ctx context.Context, daemonSet string, on *v1.Node) (_ *proxyconfig.Config, err error) {
	template, err := a.template(ctx, daemonSet)
	if err != nil {
		return nil, err
	}
	// The ConfigMaps are written out as they would be on a node, so that configOf can read them.
	root, err := os.MkdirTemp("", "keelson-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(root)) }()
	pod := placedOn(on, &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: daemonSet}, Spec: template})
	for _, volume := range template.Volumes {
		if volume.ConfigMap == nil {
			continue
		}
		object, err := a.ConfigMaps(metav1.NamespaceSystem).Get(ctx, volume.ConfigMap.Name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		files := object.Data
		if items := volume.ConfigMap.Items; len(items) > 0 {
			files = map[string]string{}
			for _, item := range items {
				files[item.Path] = object.Data[item.Key]
			}
		}
		for name, text := range files {
			if path := filepath.Join(volume.Name, name); filepath.IsLocal(path) {
				if err := write(filepath.Join(configMapsDir(root, pod), path), text); err != nil {
					return nil, err
				}
			}
		}
	}
	return configOf(ctx, pod, root, podObjects{a})
}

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
func configOf(ctx context.Context, pod *v1.Pod, rootDir string, objects spec.Objects) (*proxyconfig.Config, error) {
	for _, c := range pod.Spec.Containers {
		if !podspec.IsKubeProxy(c) {
			continue
		}
		args, err := kubeProxyArgs(ctx, pod, &c, objects)
		if err != nil {
			return nil, fmt.Errorf("pod %s: %w", pod.Name, err)
		}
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
	return nil, fmt.Errorf("pod %s: no container's command runs kube-proxy", pod.Name)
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
