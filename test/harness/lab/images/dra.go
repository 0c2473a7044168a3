package images

import (
	"context"
	"errors"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// BuildDRA stores the images of upstream's DRA specs. Their driver runs inside the e2e binary,
// and reaches a node through a pod of the CSI mock driver's image.
func BuildDRA(ctx context.Context, cache programs.Cache) error {
	source, err := cache.KubernetesSource(ctx)
	if err != nil {
		return err
	}
	p := &parts{ctx: ctx, cache: cache}
	plugin, standIns := p.sampleDevicePlugin(), map[string]image{mockDriverImage: p.mockDriver()}
	if p.err != nil {
		return p.err
	}
	return errors.Join(plugin.put(Store(cache)), putMockImages(cache, source, standIns))
}

const mockDriverImage = "sig-storage/hostpathplugin"

// mockDriver has a shell, with which the DRA specs write CDI files.
func (p *parts) mockDriver() image {
	path, err := p.cache.MockDriver(p.ctx)
	p.err = errors.Join(p.err, err)
	return image{config: entrypoint("/hostpathplugin"), layers: on(p.busybox(), registry.Layer{"hostpathplugin": {Source: path}})}
}

func (p *parts) sampleDevicePlugin() image {
	path, err := p.cache.KubernetesTool(p.ctx, "sample-device-plugin", "k8s.io/kubernetes/test/images/sample-device-plugin")
	p.err = errors.Join(p.err, err)
	return image{"e2e-test-images/sample-device-plugin:1.8.0", entrypoint("/sampledeviceplugin", "-alsologtostderr"), on(p.busybox(), registry.Layer{"sampledeviceplugin": {Source: path}})}
}
