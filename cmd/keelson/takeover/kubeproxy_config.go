package takeover

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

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
	text, _ := proxyText(cfg, "") // what was decoded encodes
	return fmt.Sprintf("%s %.8x", cfg.Mode, sha256.Sum256([]byte(text)))
}

// kubeProxyConfig returns the configuration that a new pod of the DaemonSet would have.
func (a *apiClient) kubeProxyConfig(ctx context.Context, daemonSet string) (_ *proxyconfig.Config, err error) {
	spec, err := a.template(ctx, daemonSet)
	if err != nil {
		return nil, err
	}
	// The ConfigMaps are written out as they would be on a node, so that configOf can read them.
	root, err := os.MkdirTemp("", "keelson-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(root)) }()
	pod := &v1.Pod{ObjectMeta: metav1.ObjectMeta{Name: daemonSet}, Spec: spec}
	for _, volume := range spec.Volumes {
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
	return configOf(pod, root)
}
