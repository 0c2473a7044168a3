package images

import (
	"errors"
	"os"
	"path"
	"path/filepath"
	"strings"

	"keelson/test/harness/lab/registry"
)

// fakeRegistry is what agnhost's fake-registry-server serves to upstream's specs of private images: pause:testing.
// It is empty for a release that has no such server.
func (p *parts) fakeRegistry() registry.Layer {
	if _, err := os.Stat(filepath.Join(p.upstream, "agnhost/fakeregistryserver")); err != nil {
		return nil
	}
	// No other image has this ID, so a node never has it before a spec pulls it.
	const name, root = "fake-registry/pause:testing", "var/registry/pause"
	store := Store(p.cache)
	err := image{name, registry.Config{Entrypoint: []string{"/pause"}, User: "65535:65535"}, on(p.program("pause", "pause"))}.put(store)
	manifest, blobs, readErr := store.Export(name)
	p.err = errors.Join(p.err, err, readErr)
	layer := registry.Layer{path.Join(root, "manifests/testing"): {Text: manifest, Mode: 0o644}}
	for digest, content := range blobs {
		folder := "blobs"
		if digest == manifest {
			folder = "manifests"
		}
		algorithm, hash, _ := strings.Cut(digest, ":")
		nested := path.Join(algorithm, hash[:2], hash, "data")
		layer[path.Join(root, folder, nested)] = registry.File{Text: string(content), Mode: 0o644}
		// Early releases of the server look for a file that is named for the digest.
		layer[path.Join(root, folder, digest)] = registry.File{Link: nested}
	}
	return layer
}
