package programs

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
)

// Addon is Tool for a program that is mostly Kubernetes's libraries. It is built with the very
// dependencies of this release, so that Go has compiled nearly all of it before.
func (c Cache) Addon(ctx context.Context, name, pkg, version string) (string, error) {
	dir := c.kubernetesDir(name + "-" + version)
	path := filepath.Join(dir, "bin", name)
	return path, c.produce(ctx, path, func(output string) error {
		upstream, err := c.upstreamModule(ctx)
		if err != nil {
			return err
		}
		module := kubernetesModule(upstream, c.Version)
		for _, required := range regexp.MustCompile(`(?m)^\t(\S+) (v\S+)`).FindAllStringSubmatch(upstream, -1) {
			if required[2] != "v0.0.0" {
				module += fmt.Sprintf("replace %[1]s => %[1]s %[2]s\n", required[1], required[2])
			}
		}
		if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(module), 0o644); err != nil {
			return err
		}
		if _, err := run(ctx, dir, goEnv(false), "go", "get", "-tool", pkg+"@"+version); err != nil {
			return err
		}
		_, err = run(ctx, dir, goEnv(false), "go", "build", "-ldflags=-s -w", "-o", output, pkg)
		return err
	})
}
