package programs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// Unpack returns a folder of the cache with the files of packages from another Debian release. The host's packages and
// package lists stay as they are.
func (c Cache) Unpack(ctx context.Context, suite string, packages ...string) (string, error) {
	root := c.unpacked(suite, packages[0])
	return root, c.produce(ctx, root, func(output string) error {
		work, err := os.MkdirTemp("", "keelson-lab-apt-")
		if err != nil {
			return err
		}
		defer func() { _ = os.RemoveAll(work) }()
		mirrors, err := run(ctx, work, nil, "apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", "Identifier: Packages", "Release: bookworm")
		if err != nil {
			return err
		}
		mirror, _, _ := strings.Cut(string(mirrors), "\n")
		source := fmt.Appendf(nil, "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", mirror, suite)
		if err := errors.Join(os.WriteFile(work+"/sources.list", source, 0o644), os.MkdirAll(work+"/lists/partial", 0o755)); err != nil {
			return err
		}
		const script = `
output=$1; shift
apt() {
	apt-get -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$PWD/lists" \
		-o Dir::State::Status=/dev/null -o Dir::Cache="$PWD" -o Acquire::Languages=none "$@"
}
apt update --error-on=any
apt download "$@"
for file in *.deb; do dpkg-deb --extract "$file" "$output"; done`
		_, err = run(ctx, work, nil, append([]string{"sh", "-ec", script, "sh", output}, packages...)...)
		return err
	})
}

func (c Cache) unpacked(suite, name string) string { return filepath.Join(c.Dir, name+"-"+suite) }
