package images

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// Debian returns a layer with the programs of some of Debian 12's packages, which are not installed on the host.
// The libraries that they need and do not bring are the host's.
func Debian(ctx context.Context, cache programs.Cache, packages ...string) (registry.Layer, error) {
	root, err := cache.Unpack(ctx, "bookworm", packages...)
	if err != nil {
		return nil, err
	}
	layer, linked := registry.Layer{}, []string{}
	unused, loaded := regexp.MustCompile(`^usr/share/(doc|locale|man)$`), regexp.MustCompile(`bin/|\.so`)
	err = fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		path := filepath.Join(root, name)
		switch {
		case err != nil:
		case unused.MatchString(name):
			return fs.SkipDir
		case entry.Type().IsRegular():
			layer[name] = registry.File{Source: path}
			if loaded.MatchString(name) {
				linked = append(linked, path)
			}
		case !entry.IsDir():
			target, err := os.Readlink(path)
			layer[name] = registry.File{Link: target}
			return err
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	ldd := exec.CommandContext(ctx, "ldd", linked...)
	folders, _ := filepath.Glob(root + "/usr/lib/*")
	more, _ := filepath.Glob(root + "/lib/*")
	ldd.Env = append(ldd.Environ(), "LD_LIBRARY_PATH="+strings.Join(append(folders, more...), ":"))
	out, _ := ldd.Output() // it fails on a script
	if missing := regexp.MustCompile(`\S+ => not found`).Find(out); missing != nil {
		return nil, fmt.Errorf("the packages %q lack a library: %s", packages, missing)
	}
	for _, path := range librariesIn(out) {
		if !strings.HasPrefix(path, root+"/") {
			layer[path] = registry.File{Source: path}
		}
	}
	return layer, nil
}
