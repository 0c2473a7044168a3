package takeover

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	proxyconfig "keelson/network/proxy/config"
)

// originPrefix starts the line of the proxy half's file that tells an edit
// of that file from a change in kube-proxy's own configuration.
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

// followKubeProxy brings the loaded copy up to date, if kube-proxy's configuration has changed since it was made.
func (s *survey) followKubeProxy(ctx context.Context) {
	text, _ := os.ReadFile(s.proxyFile) // it has just been loaded
	if _, rest, ok := strings.Cut(string(text), originPrefix); ok {
		s.origin, _, _ = strings.Cut(rest, "\n")
	}
	if s.asAdmin == nil {
		return
	}
	stock, err := s.asAdmin.kubeProxyConfig(ctx, s.daemonSet)
	if err != nil {
		s.add(warn, "proxy", s.proxyFile+" was not compared with kube-proxy's configuration: "+err.Error(), "if that has changed, make the same change in the file")
		return
	}
	origin := originOf(stock)
	wasMode, _, _ := strings.Cut(s.origin, " ")
	// A mode that was chosen for this node stays.
	if s.proxyConfig.Mode != wasMode {
		stock.Mode = s.proxyConfig.Mode
	}
	switch {
	case origin == s.origin || originOf(stock) == originOf(s.proxyConfig):
	case s.origin == "":
		s.add(warn, "proxy", s.proxyFile+" differs from kube-proxy's configuration, and does not say which of them has changed",
			`if you did not edit the file, run "keelson uninstall" and "keelson install"`)
	default:
		s.add(warn, "proxy", "kube-proxy's configuration has changed since it was copied to "+s.proxyFile, `"keelson install" copies it again, over any edits`)
		s.proxyConfig, s.origin, s.copyIsStale = stock, origin, true
	}
}

// kubeProxyConfig returns the configuration that a new pod of the DaemonSet would have.
func (a *api) kubeProxyConfig(ctx context.Context, daemonSet string) (_ *proxyconfig.Config, err error) {
	spec, err := a.template(ctx, daemonSet)
	if err != nil {
		return nil, err
	}
	// The files go where a node would have them, so that one reader serves both.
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
