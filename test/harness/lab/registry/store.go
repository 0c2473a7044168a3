// Package registry owns the lab's images: a store of them on disk, and a server to pull them from.
package registry

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

const manifestType = "application/vnd.oci.image.manifest.v1+json"

// A Store is a folder of blobs and tags.
type Store string

// A Blob describes stored content, as an OCI descriptor does.
type Blob struct {
	MediaType string `json:"mediaType"`
	Digest    string `json:"digest"`
	Size      int64  `json:"size"`
}

// Config is how an image runs, as in the OCI image configuration.
type Config struct {
	Entrypoint []string            `json:",omitempty"`
	Cmd        []string            `json:",omitempty"`
	Env        []string            `json:",omitempty"`
	User       string              `json:",omitempty"`
	WorkingDir string              `json:",omitempty"`
	StopSignal string              `json:",omitempty"`
	Labels     map[string]string   `json:",omitempty"`
	Volumes    map[string]struct{} `json:",omitempty"`
}

type manifest struct {
	SchemaVersion int    `json:"schemaVersion"`
	MediaType     string `json:"mediaType"`
	Config        Blob   `json:"config"`
	Layers        []Blob `json:"layers"`
}

type imageConfig struct {
	Architecture string `json:"architecture"`
	OS           string `json:"os"`
	Config       Config `json:"config"`
	RootFS       struct {
		Type    string   `json:"type"`
		DiffIDs []string `json:"diff_ids"`
	} `json:"rootfs"`
}

// Put stores an image under name, which is "repository:tag" with no registry host, and returns its digest.
func (s Store) Put(name string, config Config, layers []Blob) (string, error) {
	tag, err := s.tagFile(name)
	if err != nil {
		return "", err
	}
	image := imageConfig{Architecture: runtime.GOARCH, OS: "linux", Config: config}
	image.RootFS.Type = "layers"
	for _, layer := range layers {
		image.RootFS.DiffIDs = append(image.RootFS.DiffIDs, layer.Digest) // layers are not compressed
	}
	configBlob, err := s.putBlob("application/vnd.oci.image.config.v1+json", func(w io.Writer) error {
		return json.NewEncoder(w).Encode(image)
	})
	if err != nil {
		return "", err
	}
	manifestBlob, err := s.putBlob(manifestType, func(w io.Writer) error {
		return json.NewEncoder(w).Encode(manifest{2, manifestType, configBlob, layers})
	})
	if err != nil {
		return "", err
	}
	return manifestBlob.Digest, s.putText(tag, manifestBlob.Digest)
}

// Layers returns the layers of a stored image.
func (s Store) Layers(name string) ([]Blob, error) {
	_, m, err := s.readManifest(name)
	return m.Layers, err
}

// Export returns the digest of a stored image's manifest, and by digest the manifest and all that it refers to.
func (s Store) Export(name string) (digest string, blobs map[string][]byte, _ error) {
	digest, m, err := s.readManifest(name)
	if err != nil {
		return "", nil, err
	}
	blobs = map[string][]byte{}
	for _, blob := range append(m.Layers, m.Config, Blob{Digest: digest}) {
		if blobs[blob.Digest], err = os.ReadFile(s.blobFile(blob.Digest)); err != nil {
			return "", nil, err
		}
	}
	return digest, blobs, nil
}

func (s Store) readManifest(name string) (digest string, m manifest, err error) {
	if digest, err = s.resolve(name); err != nil {
		return "", m, err
	}
	text, err := os.ReadFile(s.blobFile(digest))
	if err == nil {
		err = json.Unmarshal(text, &m)
	}
	return digest, m, err
}

func (s Store) resolve(name string) (string, error) {
	tag, err := s.tagFile(name)
	if err != nil {
		return "", err
	}
	digest, err := os.ReadFile(tag)
	return string(digest), err
}

func (s Store) tagFile(name string) (string, error) {
	if !filepath.IsLocal(name) || strings.Count(name, ":") != 1 {
		return "", fmt.Errorf("image name %q: want repository:tag", name)
	}
	return filepath.Join(string(s), "tags", name), nil
}

func (s Store) blobFile(digest string) string {
	return filepath.Join(string(s), "blobs", filepath.Base(digest))
}

func (s Store) putBlob(mediaType string, write func(io.Writer) error) (Blob, error) {
	blob := Blob{MediaType: mediaType}
	err := s.putFile(func(file *os.File) (string, error) {
		hash := sha256.New()
		if err := write(io.MultiWriter(file, hash)); err != nil {
			return "", err
		}
		var err error
		blob.Digest = fmt.Sprintf("sha256:%x", hash.Sum(nil))
		blob.Size, err = file.Seek(0, io.SeekCurrent)
		return s.blobFile(blob.Digest), err
	})
	return blob, err
}

func (s Store) putText(path, text string) error {
	return s.putFile(func(file *os.File) (string, error) {
		_, err := file.WriteString(text)
		return path, err
	})
}

// putFile moves what fill wrote to the path that it returns, so that readers never see part of a file.
func (s Store) putFile(fill func(*os.File) (string, error)) error {
	if err := os.MkdirAll(string(s), 0o755); err != nil {
		return err
	}
	file, err := os.CreateTemp(string(s), "partial")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	path, err := fill(file)
	if err := errors.Join(err, file.Close()); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.Rename(file.Name(), path)
}
