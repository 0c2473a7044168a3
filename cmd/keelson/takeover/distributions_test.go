package takeover

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	proxyconfig "keelson/network/proxy/config"
)

// The cases are those of the lab's suite, which describes their form.
func TestEachDistributionsSettingsLoadWithOnlyHarmlessWarnings(t *testing.T) {
	paths, _ := filepath.Glob("../../../test/suites/distributions/testdata/*.yaml") // the pattern is sound
	if len(paths) == 0 {
		t.Fatal("there are no cases")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			var c struct {
				Kubelet, KubeProxy []string
				Files, Warnings    map[string]string
			}
			text, err := os.ReadFile(path)
			must(t, errors.Join(err, yaml.Unmarshal(text, &c)))
			for _, url := range regexp.MustCompile(`https?://[^\s/]*`).FindAllString(string(text), -1) {
				if !regexp.MustCompile(`//(127\.0\.0\.1|172\.30\.0\.1):\d+$`).MatchString(url) {
					t.Errorf("%s is outside the lab", url)
				}
			}
			root := t.TempDir()
			for name, text := range c.Files {
				must(t, errors.Join(write(root+name, text), os.Chmod(root+name, 0o755)))
			}
			warnings := kubeletWarnings(t, root, c.Kubelet)
			if c.KubeProxy != nil {
				warnings = append(warnings, proxyWarnings(t, root, c.KubeProxy)...)
			}
			expected := slices.Collect(maps.Keys(c.Warnings))
			for _, warning := range warnings {
				if i := slices.IndexFunc(expected, func(part string) bool { return strings.Contains(warning, part) }); i >= 0 {
					expected = slices.Delete(expected, i, i+1)
				} else {
					t.Errorf("the case does not say why this is harmless: %s", warning)
				}
			}
			if len(expected) > 0 {
				t.Errorf("no warning has %q", expected)
			}
		})
	}
}

// kubeletWarnings runs the doctor's checks of the configuration, on files under root.
func kubeletWarnings(t *testing.T, root string, flags []string) (warnings []string) {
	s := &survey{args: []string{"--root-dir=" + root}}
	for _, flag := range flags {
		s.args = append(s.args, regexp.MustCompile(`^--(config|image-credential)[\w-]*=`).ReplaceAllString(flag, "${0}"+root))
	}
	s.args = append(s.args, "--hostname-override=node1") // whatever this machine is called
	if s.checkConfig() {
		s.checkReferencedFiles()
	}
	for _, f := range s.Findings {
		switch f.Level {
		case fail:
			t.Error(f.Message)
		case warn:
			warnings = append(warnings, f.Message)
		}
	}
	return warnings
}

// proxyWarnings copies kube-proxy's configuration as install does, and checks that the copy means the same.
func proxyWarnings(t *testing.T, root string, flags []string) []string {
	pod := &v1.Pod{Spec: v1.PodSpec{
		Volumes:    []v1.Volume{{Name: "root", VolumeSource: v1.VolumeSource{HostPath: &v1.HostPathVolumeSource{Path: root}}}},
		Containers: []v1.Container{{Command: []string{"kube-proxy"}, Args: flags, VolumeMounts: []v1.VolumeMount{{Name: "root", MountPath: "/"}}}},
	}}
	cfg, err := configOf(t.Context(), pod, root, nil)
	must(t, err)
	text, err := proxyText(cfg, "")
	must(t, errors.Join(err, write(root+"/copy", text)))
	copied, err := proxyconfig.Load(root + "/copy")
	must(t, err)
	if copied.Mode != cfg.Mode || copied.Conntrack != cfg.Conntrack || copied.HealthzAddress != cfg.HealthzAddress || copied.MetricsAddress != cfg.MetricsAddress {
		t.Errorf("the copy is %+v, of %+v", copied, cfg)
	}
	return cfg.Warnings
}
