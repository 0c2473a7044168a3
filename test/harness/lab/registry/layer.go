package registry

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// A File is an entry in a layer: a folder, a link, a copy of a host file, or else Text.
type File struct {
	Dir    bool
	Link   string
	Source string
	Text   string
	Mode   int64 // 0 means 0755
}

// A Layer maps paths in an image to their content. Parent folders are implied.
type Layer map[string]File

// PutLayer stores a layer. It packs it only if it, or a host file in it, has changed.
func (s Store) PutLayer(layer Layer) (Blob, error) {
	key := sha256.New()
	for _, name := range slices.Sorted(maps.Keys(layer)) {
		_, _ = fmt.Fprintf(key, "%q %#v\n", name, layer[name])
		if source := layer[name].Source; source != "" {
			info, err := os.Stat(source)
			if err != nil {
				return Blob{}, err
			}
			_, _ = fmt.Fprintln(key, info.Size(), info.ModTime().UnixNano())
		}
	}
	memo := filepath.Join(string(s), "packed", fmt.Sprintf("%x", key.Sum(nil)))
	var blob Blob
	if text, err := os.ReadFile(memo); err == nil && json.Unmarshal(text, &blob) == nil {
		return blob, nil
	}
	blob, err := s.putBlob("application/vnd.oci.image.layer.v1.tar", layer.pack)
	if err != nil {
		return blob, err
	}
	text, err := json.Marshal(blob)
	if err != nil {
		return blob, err
	}
	return blob, s.putText(memo, string(text))
}

func (l Layer) pack(w io.Writer) error {
	all := Layer{}
	for name, file := range l {
		name = strings.TrimPrefix(path.Clean("/"+name), "/")
		all[name] = file
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			if _, listed := all[dir]; !listed {
				all[dir] = File{Dir: true}
			}
		}
	}
	archive := tar.NewWriter(w)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if err := all[name].pack(archive, name); err != nil {
			return fmt.Errorf("pack %s: %w", name, err)
		}
	}
	return archive.Close()
}

func (f File) pack(archive *tar.Writer, name string) error {
	header := tar.Header{Name: name, Mode: f.Mode, ModTime: time.Unix(1e9, 0)}
	if f.Mode == 0 {
		header.Mode = 0o755
	}
	content := []byte(f.Text)
	switch {
	case f.Dir:
		header.Typeflag = tar.TypeDir
	case f.Link != "":
		header.Typeflag, header.Linkname = tar.TypeSymlink, f.Link
	case f.Source != "":
		var err error
		if content, err = os.ReadFile(f.Source); err != nil {
			return err
		}
	}
	header.Size = int64(len(content))
	if err := archive.WriteHeader(&header); err != nil {
		return err
	}
	_, err := archive.Write(content)
	return err
}
