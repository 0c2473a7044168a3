package volumes

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"unique"

	"keelson/volumes/internal/disk"
)

// existingFiles are the files that an earlier run left in a projection. They are used while its sources cannot be read.
type existingFiles struct {
	files payload
	// texts interns the contents, so that equal files of all pods share one copy in memory.
	texts []unique.Handle[string]
}

// readExistingFiles fails if a file is missing that a top-level symlink or the volume's spec names.
func readExistingFiles(dir string, p projection) (*existingFiles, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	f := &existingFiles{files: payload{}}
	err = fs.WalkDir(root.FS(), dataLink, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		info, err := root.Lstat(path)
		if err != nil {
			return err
		}
		data, err := root.ReadFile(path)
		text := unique.Make(string(data))
		f.texts = append(f.texts, text)
		f.files[strings.TrimPrefix(path, dataLink+"/")] = file{text: text.Value(), mode: info.Mode().Perm(), owner: new(ownerOf(info))}
		return err
	})
	if err != nil {
		return nil, err
	}
	for i := range p.sources {
		for _, path := range sourceOf(&p.sources[i]).requiredPaths {
			if _, ok := f.files[filepath.Clean(path)]; !ok {
				return nil, fmt.Errorf("%q is missing", path)
			}
		}
	}
	entries, err := disk.List(dir)
	visible := fileTree{files: f.files}.links()
	for _, entry := range entries {
		if name := entry.Name(); entry.Type() == fs.ModeSymlink && !strings.HasPrefix(name, "..") && !visible.Has(name) {
			return nil, fmt.Errorf("%q is missing", name)
		}
	}
	return f, err
}
