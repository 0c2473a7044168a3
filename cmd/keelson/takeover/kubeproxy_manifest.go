package takeover

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"keelson/internal/podspec"
	"keelson/internal/textfile"
)

const hiddenSuffix = ".keelson"

// A proxyManifest is the file of a kube-proxy that is a static pod. install hides it, by a name that begins with a dot.
type proxyManifest struct {
	// path is where the file is while kube-proxy runs.
	path   string
	pod    *v1.Pod
	hidden bool
}

func (m *proxyManifest) hiddenPath() string {
	return filepath.Join(filepath.Dir(m.path), "."+filepath.Base(m.path)+hiddenSuffix)
}

// findProxyManifest returns kube-proxy's manifest in a folder of static pods, or nil. One that was written again after
// install hid it comes before the hidden one.
func findProxyManifest(dir string) (found *proxyManifest, err error) {
	entries, _ := os.ReadDir(dir) // a node need not have that folder
	for _, entry := range entries {
		name, hidden := strings.CutPrefix(entry.Name(), ".")
		if hidden {
			var ours bool
			if name, ours = strings.CutSuffix(name, hiddenSuffix); !ours {
				continue
			}
		}
		switch pod := readKubeProxyPod(filepath.Join(dir, entry.Name())); {
		case pod == nil:
		case found == nil || found.hidden && !hidden:
			found = &proxyManifest{filepath.Join(dir, name), pod, hidden}
		case !hidden:
			err = fmt.Errorf("both %s and %s run kube-proxy", found.path, filepath.Join(dir, name))
		}
	}
	return found, err
}

// readKubeProxyPod returns nil for any file but a manifest of kube-proxy.
func readKubeProxyPod(path string) *v1.Pod {
	var pod v1.Pod
	text, err := textfile.Read(path, maxFileSize)
	if err != nil || yaml.Unmarshal(text, &pod) != nil || pod.Namespace != metav1.NamespaceSystem || !slices.ContainsFunc(pod.Spec.Containers, podspec.IsKubeProxy) {
		return nil
	}
	return &pod
}

// manifestsLink leads to the folder of a hidden manifest, for an uninstall whose configuration no longer loads.
func (h host) manifestsLink() string { return h.proxyFile + ".manifests" }

func (m *proxyManifest) hideStep(link string) step {
	return step{"Stop kube-proxy, by renaming " + m.path + " to " + m.hiddenPath(), func(context.Context) error {
		folder, err := filepath.Abs(filepath.Dir(m.path))
		if err != nil {
			return err
		}
		if err := os.Symlink(folder, link); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		return os.Rename(m.path, m.hiddenPath())
	}}
}

func (m *proxyManifest) restoreSteps() []step {
	switch {
	case m.hidden:
		return []step{{"Let kube-proxy return, by renaming " + m.hiddenPath() + " to " + m.path, func(context.Context) error {
			return os.Rename(m.hiddenPath(), m.path)
		}}}
	case exists(m.hiddenPath()):
		return []step{{"Remove " + m.hiddenPath() + ", since " + m.path + " was written again", func(context.Context) error {
			return remove(m.hiddenPath())
		}}}
	}
	return nil
}
