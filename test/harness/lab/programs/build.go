package programs

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A recipe builds the programs of one Go module. Each gets a main module of its own, so that their
// dependencies cannot conflict.
type recipe struct {
	name, version string
	programs      [][2]string // name and package
	tags          string
	flags         []string // further ones for go build
	cgo           bool
}

func (r recipe) folder() string { return r.name + "-" + r.version }

var (
	containerd = recipe{name: "containerd", version: "v2.4.2", tags: "no_btrfs,no_devmapper,no_zfs", programs: [][2]string{
		{"containerd", "github.com/containerd/containerd/v2/cmd/containerd"},
		{"containerd-shim-runc-v2", "github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2"},
		{"ctr", "github.com/containerd/containerd/v2/cmd/ctr"},
	}}
	etcd    = recipe{name: "etcd", version: "v3.6.17", programs: [][2]string{{"etcd", "go.etcd.io/etcd/server/v3"}}}
	coredns = recipe{name: "coredns", version: "v1.13.2", programs: [][2]string{{"coredns", "github.com/coredns/coredns"}}}
	runc    = recipe{name: "runc", version: "v1.4.1", tags: "seccomp", cgo: true, programs: [][2]string{{"runc", "github.com/opencontainers/runc"}}}
)

func goEnv(cgo bool) []string {
	// The compiler spends much of its time collecting garbage, and these are large builds.
	env := []string{"GOFLAGS=-mod=mod -buildvcs=false", "GOWORK=off", "CGO_ENABLED=0", "GOGC=400"}
	if cgo {
		env[2] = "CGO_ENABLED=1"
	}
	return env
}

// produce makes a file once. It appears only when it is whole.
func (c Cache) produce(ctx context.Context, path string, write func(output string) error) error {
	return c.once(ctx, strings.TrimPrefix(path, c.Dir+"/"), func() bool { return exists(path) }, func() error {
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := write(path + ".partial"); err != nil {
			return err
		}
		return os.Rename(path+".partial", path)
	})
}

func (c Cache) build(ctx context.Context, r recipe) error {
	dir := filepath.Join(c.Dir, r.folder())
	for _, program := range r.programs {
		err := c.produce(ctx, filepath.Join(dir, "bin", program[0]), func(output string) error {
			if !exists(filepath.Join(dir, "go.mod")) {
				if _, err := run(ctx, dir, goEnv(r.cgo), "go", "mod", "init", "lab/"+r.name); err != nil {
					return err
				}
			}
			if _, err := run(ctx, dir, goEnv(r.cgo), "go", "get", "-tool", program[1]+"@"+r.version); err != nil {
				return err
			}
			_, err := run(ctx, dir, goEnv(r.cgo), slices.Concat([]string{"go", "build", "-tags=" + r.tags}, r.flags, []string{"-o", output, program[1]})...)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// Tool returns the path of a program that only some tests need, built from a published Go package if need be.
func (c Cache) Tool(ctx context.Context, name, pkg, version string) (string, error) {
	r := recipe{name: name, version: version, programs: [][2]string{{name, pkg}}}
	return filepath.Join(c.Dir, r.folder(), "bin", name), c.build(ctx, r)
}

// KubernetesTool is Tool for a package of Kubernetes itself.
func (c Cache) KubernetesTool(ctx context.Context, name, pkg string) (string, error) {
	return c.kubernetesDir("bin/" + name), c.buildKubernetes(ctx, name, "build", "-ldflags=-s -w", pkg)
}

func (c Cache) installKubernetes(ctx context.Context) error {
	return c.InstallKubernetes(ctx, "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl", "kubeadm")
}

// InstallKubernetes makes sure of some of the release's programs, for a test that needs no more of it.
func (c Cache) InstallKubernetes(ctx context.Context, names ...string) error {
	if c.conda(ctx, c.kubernetesDir(""), "kube-apiserver",
		"kubernetes-server="+c.Version, "kubernetes-node="+c.Version, "kubernetes-client="+c.Version) {
		return nil
	}
	for _, name := range names {
		if err := c.buildKubernetes(ctx, name, "build", c.versionFlags(), "k8s.io/kubernetes/cmd/"+name); err != nil {
			return err
		}
	}
	return nil
}

// versionFlags make a program of Kubernetes know its release.
func (c Cache) versionFlags() string {
	flags := "-ldflags=-s -w"
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		flags += fmt.Sprintf(" -X %[1]s.gitVersion=v%[2]s -X %[1]s.gitMajor=1 -X %[1]s.gitMinor=%[3]s",
			pkg, c.Version, strings.Split(c.Version, ".")[1])
	}
	return flags
}

// buildKubernetes runs "go verb args" in a module that requires k8s.io/kubernetes.
func (c Cache) buildKubernetes(ctx context.Context, name, verb string, args ...string) error {
	return c.produce(ctx, c.kubernetesDir("bin/"+name), func(output string) error {
		err := c.produce(ctx, c.kubernetesDir("go.mod"), func(output string) error {
			upstream, err := c.upstreamModule(ctx)
			if err != nil {
				return err
			}
			return os.WriteFile(output, []byte(kubernetesModule(upstream, c.Version)), 0o644)
		})
		if err != nil {
			return err
		}
		_, err = run(ctx, c.kubernetesDir(""), goEnv(false), append([]string{"go", verb, "-o", output}, args...)...)
		return err
	})
}

// upstreamModule returns the text of Kubernetes's own go.mod.
func (c Cache) upstreamModule(ctx context.Context) (string, error) {
	source, err := c.KubernetesSource(ctx)
	if err != nil {
		return "", err
	}
	text, err := os.ReadFile(filepath.Join(source, "go.mod"))
	return string(text), err
}

// kubernetesModule returns a go.mod that can build k8s.io/kubernetes, which requires its staging
// modules at v0.0.0 and so needs each one replaced by its published release.
func kubernetesModule(upstream, version string) string {
	text := fmt.Sprintf("module lab/kubernetes\n\ngo 1.26.0\n\nrequire k8s.io/kubernetes v%s\n\n", version)
	for _, match := range regexp.MustCompile(`(\S+) => \./staging/`).FindAllStringSubmatch(upstream, -1) {
		text += fmt.Sprintf("replace %[1]s => %[1]s v0%s\n", match[1], strings.TrimPrefix(version, "1"))
	}
	return text
}

// KubernetesSource returns the folder of upstream's source, in Go's module cache.
func (c Cache) KubernetesSource(ctx context.Context) (string, error) {
	out, err := run(ctx, "/", goEnv(false), "go", "mod", "download", "-json", "k8s.io/kubernetes@v"+c.Version)
	if err != nil {
		return "", err
	}
	var module struct{ Dir string }
	err = json.Unmarshal(out, &module)
	return module.Dir, err
}

// BuildLabinit builds labinit from the checkout, which is quick if it is up to date, and returns its path.
func (c Cache) BuildLabinit(ctx context.Context, checkout string) (string, error) {
	path := filepath.Join(c.Dir, "bin", "labinit")
	quiet := c
	quiet.Progress = io.Discard
	return path, quiet.once(ctx, "labinit", func() bool { return false }, func() error {
		_, err := run(ctx, filepath.Join(checkout, "test"), []string{"CGO_ENABLED=0"}, "go", "build", "-buildvcs=false", "-o", path, "./harness/lab/labinit")
		return err
	})
}
