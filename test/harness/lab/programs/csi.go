package programs

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"os"
	"path/filepath"

	"keelson/test/harness/repo"
)

//go:embed csi.mod
var csiModule string

//go:embed hostpathplugin.go
var hostpathSource []byte

// MockDriver returns the path of the stand-in for the hostpath CSI driver, built if need be.
func (c Cache) MockDriver(ctx context.Context) (string, error) {
	name := fmt.Sprintf("hostpathplugin-%.4x", sha256.Sum256(hostpathSource))
	source := c.kubernetesDir(name + ".go")
	if err := c.produce(ctx, source, func(output string) error { return os.WriteFile(output, hostpathSource, 0o644) }); err != nil {
		return "", err
	}
	return c.KubernetesTool(ctx, name, source)
}

// CSITool returns the path of one of the CSI project's programs, built if need be. command is its
// package below github.com/kubernetes-csi, such as "csi-test/v5/cmd/csi-sanity".
func (c Cache) CSITool(ctx context.Context, command string) (string, error) {
	dir := filepath.Join(c.Dir, fmt.Sprintf("csi-%.4x", sha256.Sum256([]byte(csiModule))))
	path := filepath.Join(dir, "bin", filepath.Base(command))
	return path, c.produce(ctx, path, func(output string) error {
		err := c.produce(ctx, filepath.Join(dir, "go.mod"), func(output string) error {
			return os.WriteFile(output, []byte(csiModule), 0o644)
		})
		if err != nil {
			return err
		}
		_, err = run(ctx, dir, goEnv(false), "go", "build", "-ldflags=-s -w", "-o", output, "github.com/kubernetes-csi/"+command)
		return err
	})
}

// LocalTool builds the program in test/harness/cmd/<name>, which is quick if it is up to date, and returns its path.
func (c Cache) LocalTool(ctx context.Context, name string) (string, error) {
	source, err := repo.Path("test/harness/cmd/" + name)
	if err != nil {
		return "", err
	}
	path := filepath.Join(c.Dir, "bin", name)
	return path, c.once(ctx, name, func() bool { return false }, func() error {
		_, err := run(ctx, source, []string{"CGO_ENABLED=0"}, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", path, ".")
		return err
	})
}
