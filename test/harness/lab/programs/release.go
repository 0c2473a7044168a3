package programs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// ErrNoHistory is the error of a source archive or a shallow clone.
var ErrNoHistory = errors.New("this checkout lacks the released commit")

// Release returns the path of Keelson as it was at a commit of the checkout's history. It is built once.
func (c Cache) Release(ctx context.Context, checkout, commit string) (string, error) {
	path := filepath.Join(c.Dir, "releases", "keelson-"+commit)
	return path, c.produce(ctx, path, func(output string) error {
		// Git exits with 1 if the commit is missing, and with 128 if it cannot read the repository.
		_, err := run(ctx, checkout, nil, "git", "rev-parse", "--verify", "--quiet", commit+"^{commit}")
		if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 || !exists(filepath.Join(checkout, ".git")) {
			return fmt.Errorf("%w %s; in a shallow clone, run \"git fetch --unshallow\"", ErrNoHistory, commit)
		} else if err != nil {
			return err
		}
		source, err := os.MkdirTemp(filepath.Dir(path), "source-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(source) }()
		archive := filepath.Join(source, "source.tar")
		if _, err := run(ctx, checkout, nil, "git", "archive", "--output", archive, commit); err != nil {
			return err
		}
		// The release's own Makefile has its build tags and its layout.
		_, err = run(ctx, source, []string{"GOFLAGS=-buildvcs=false", "GOWORK=off"}, "sh", "-ec", `tar -xf source.tar; make build; mv bin/keelson "$1"`, "sh", output)
		return err
	})
}
