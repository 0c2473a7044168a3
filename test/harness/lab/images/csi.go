package images

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// BuildCSI stores the images of upstream's CSI mock specs, under the tags that the release's manifests name. The
// provisioner, resizer and registrar are later releases of the real ones, and take minutes to build.
func BuildCSI(ctx context.Context, cache programs.Cache) error {
	source, err := cache.KubernetesSource(ctx)
	if err != nil {
		return err
	}
	p := &parts{ctx: ctx, cache: cache}
	standIns := map[string]image{"e2e-test-images/busybox": {config: registry.Config{Cmd: []string{"sh"}}, layers: on(p.busybox())}, mockDriverImage: p.mockDriver()}
	if p.err != nil {
		return p.err
	}
	sidecar := func(command string) func() (string, error) {
		return func() (string, error) { return cache.CSITool(ctx, command) }
	}
	for name, build := range map[string]func() (string, error){
		"csi-provisioner":           sidecar("external-provisioner/v6/cmd/csi-provisioner"),
		"csi-resizer":               sidecar("external-resizer/v2/cmd/csi-resizer"),
		"csi-node-driver-registrar": sidecar("node-driver-registrar/cmd/csi-node-driver-registrar"),
		"csi-attacher":              func() (string, error) { return cache.LocalTool(ctx, "csi-attacher") },
	} {
		path, err := build()
		if err != nil {
			return err
		}
		standIns["sig-storage/"+name] = image{config: entrypoint("/program"), layers: on(registry.Layer{"program": {Source: path}})}
	}
	return putMockImages(cache, source, standIns)
}

// putMockImages stores stand-ins, given by repository, under the tags of mockImages.
func putMockImages(cache programs.Cache, source string, standIns map[string]image) error {
	wanted, err := mockImages(source)
	if err != nil {
		return err
	}
	for _, name := range wanted {
		repository, _, _ := strings.Cut(name, ":")
		if i, known := standIns[repository]; known {
			if err := (image{name, i.config, i.layers}).put(Store(cache)); err != nil {
				return fmt.Errorf("build image %s: %w", name, err)
			}
		}
	}
	return nil
}

// mockImages returns each "repository:tag" that the manifests of a release's mock driver name.
func mockImages(source string) (names []string, _ error) {
	pattern := filepath.Join(source, "test/e2e/testing-manifests/storage-csi/mock/*.yaml")
	paths, _ := filepath.Glob(pattern)
	imageField := regexp.MustCompile(`image: [^/\s]+/(\S+)`)
	for _, path := range paths {
		manifest, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		for _, match := range imageField.FindAllStringSubmatch(string(manifest), -1) {
			names = append(names, match[1])
		}
	}
	if len(names) == 0 {
		return nil, fmt.Errorf("%s names no image", pattern)
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}
