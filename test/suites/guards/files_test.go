package guards

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"keelson/test/harness/lab"
	"keelson/test/harness/labtest"
	"keelson/test/suites/guards/routes"
)

const manifests = "/etc/kubernetes/manifests/"

// A form is a way in which people save a YAML file.
type form struct {
	name   string
	change func(clean string) string
	linked bool
}

func (f *fixture) forms() []form {
	windows := func(text string) string { return "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n") }
	return []form{
		{"windows", func(text string) string { return windows("---\n# Zoë's 设置\n" + text + "\n  \n") }, false},
		{"json", func(text string) string {
			compact, err := yaml.YAMLToJSON([]byte(text))
			var indented bytes.Buffer
			f.Must(errors.Join(err, json.Indent(&indented, compact, "", "\t")))
			return windows(indented.String())
		}, false},
		{"linked", func(text string) string {
			return "# first\n---\n" + strings.ReplaceAll(strings.TrimSpace(text), "\n", "  # a remark \n")
		}, true},
	}
}

// save writes a file on the node in a form, and returns its path.
func (f *fixture) save(as form, path, clean string) string {
	f.Helper()
	if as.linked {
		target := f.put("réel (copy 2)/"+strings.ReplaceAll(path, "/", "-"), as.change(clean))
		f.On(node, fmt.Sprintf("ln -s '%s' %s", target, path))
	} else {
		f.Must(node.WriteFile(f.Ctx, path, as.change(clean), 0o644))
	}
	return path
}

func (f *fixture) read(path string) string {
	f.Helper()
	text, err := node.ReadFile(f.Ctx, path)
	f.Must(err)
	return text
}

// manifestFile returns where to save one of this test's manifests, and removes that file in the end.
func (f *fixture) manifestFile(name string) string {
	path := manifests + f.NS + "-" + name + ".yaml"
	f.Cleanup(func() { f.On(node, "rm -f "+path) })
	return path
}

// manifest is a static pod. more continues its spec.
func (f *fixture) manifest(name, more string) string {
	return fmt.Sprintf("apiVersion: v1\nkind: Pod\nmetadata:\n  name: %s\n  namespace: %s\nspec:\n  hostNetwork: true\n  containers:\n  - name: app\n    image: %s\n%s",
		name, f.NS, lab.Pause, more)
}

func TestSettingsWorkAsPeopleSaveThem(t *testing.T) {
	f := serial(t)
	const proxyKubeconfig = "/var/lib/kube-proxy/kubeconfig.conf"
	config, proxyConfig := f.read(lab.KubeletConfigFile), f.read(lab.ProxyConfigFile)
	for i, as := range f.forms() {
		// A number of its own tells each form's agent from the one before.
		prefix, mark := f.dir+"/"+as.name, 51+i
		credentials := f.save(as, prefix+"-proxy.conf", f.read(proxyKubeconfig))
		f.RestartAgent(node,
			"--kubeconfig="+f.save(as, prefix+"-kubelet.conf", f.read(lab.KubeletKubeconfig)),
			"--config="+f.save(as, prefix+"-kubelet.yaml", fmt.Sprintf("%smaxPods: %d\n", config, mark)),
			"--proxy-config="+f.save(as, prefix+"-proxy.yaml", fmt.Sprintf("%sconfigSyncPeriod: %dm\n", strings.Replace(proxyConfig, proxyKubeconfig, credentials, 1), mark)))
		f.Eventually("the agent to work from the files in the form "+as.name, func() error {
			// The first needs the node's credentials, for a review of access; the second needs the proxy's too.
			kubelet, unreviewed := f.proxied("configz")
			_, unlisted := f.proxied("why/services/default/kubernetes")
			_, proxy, err := f.ask(http.MethodGet, fmt.Sprintf("http://127.0.0.1:%d/configz", routes.ProxyMetrics), "")
			return errors.Join(unreviewed, unlisted, err,
				labtest.Want(strings.Contains(kubelet, fmt.Sprintf(`"maxPods":%d,`, mark)), "the kubelet half has %s", kubelet),
				labtest.Want(strings.Contains(proxy, fmt.Sprintf(`"configSyncPeriod":"%dm0s"`, mark)) && strings.Contains(proxy, credentials), "the proxy half has %s", proxy))
		})
	}
}

func TestManifestsWorkAsPeopleSaveThem(t *testing.T) {
	f := parallel(t)
	for _, as := range f.forms() {
		f.save(as, f.manifestFile(as.name), f.manifest(as.name, "    env:\n    - name: LAST\n      value: word\n"))
	}
	for _, as := range f.forms() {
		mirror := f.Await(as.name+"-"+node.Name, "is Ready", labtest.IsReady)
		if env := mirror.Spec.Containers[0].Env; len(env) != 1 || env[0].Value != "word" {
			t.Errorf("in the form %s, the environment is %v", as.name, env)
		}
	}
}

func TestOversizedFilesAreRefusedByTheirLimit(t *testing.T) {
	f := parallel(t)
	// It is sparse, and no reader would reach its end.
	huge := f.dir + "/huge"
	f.On(node, "truncate -s 1T "+huge)
	f.Cleanup(func() { f.On(node, "rm "+huge) })
	refusal := func(limit int) string { return fmt.Sprintf("larger than the limit of %d bytes", limit) }
	for flag, limit := range map[string]int{"--config": 1 << 20, "--proxy-config": 1 << 20, "--kubeconfig": 4 << 20} {
		// With no runtime, a program that wrongly carried on would wait, and leave the node's pods alone.
		ctx, cancel := context.WithTimeout(f.Ctx, labtest.WaitTimeout)
		out, err := node.Command(ctx, keelson, "--container-runtime-endpoint=unix://"+f.dir+"/none.sock",
			"--root-dir="+f.dir+"/root", "--cert-dir="+f.dir+"/pki", flag+"="+huge).CombinedOutput()
		cancel()
		if exit, exited := errors.AsType[*exec.ExitError](err); !exited || exit.ExitCode() != 1 || !strings.Contains(string(out), huge+" is "+refusal(limit)) {
			t.Errorf("%s: got %v, want exit code 1 and %q; it printed: %s", flag, err, refusal(limit), out)
		}
	}
	manifest := f.manifestFile("huge")
	f.On(node, "ln -s "+huge+" "+manifest)
	f.awaitLog(manifest, refusal(10<<20))
}
