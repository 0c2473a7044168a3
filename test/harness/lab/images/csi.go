package images

import (
	"context"
	"fmt"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// BuildCSI stores the images of upstream's CSI mock specs, under the tags that their manifests name. The
// provisioner, resizer and registrar are later releases of the real ones, and take minutes to build.
func BuildCSI(ctx context.Context, cache programs.Cache) error {
	p := &parts{ctx: ctx, cache: cache}
	all := []image{{"e2e-test-images/busybox:1.36.1-1", registry.Config{Cmd: []string{"sh"}}, on(p.busybox())}}
	if p.err != nil {
		return p.err
	}
	sidecar := func(command string) func() (string, error) {
		return func() (string, error) { return cache.CSITool(ctx, command) }
	}
	for name, build := range map[string]func() (string, error){
		"csi-provisioner:v5.1.0":            sidecar("external-provisioner/v6/cmd/csi-provisioner"),
		"csi-resizer:v1.13.1":               sidecar("external-resizer/v2/cmd/csi-resizer"),
		"csi-node-driver-registrar:v2.13.0": sidecar("node-driver-registrar/cmd/csi-node-driver-registrar"),
		"csi-attacher:v4.8.0":               func() (string, error) { return cache.LocalTool(ctx, "csi-attacher") },
		"hostpathplugin:v1.16.1":            func() (string, error) { return cache.MockDriver(ctx) },
	} {
		path, err := build()
		if err != nil {
			return err
		}
		all = append(all, image{"sig-storage/" + name, entrypoint("/program"), on(registry.Layer{"program": {Source: path}})})
	}
	for _, i := range all {
		if err := i.put(Store(cache)); err != nil {
			return fmt.Errorf("build image %s: %w", i.name, err)
		}
	}
	return nil
}
