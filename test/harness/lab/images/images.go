// Package images owns the stand-ins for public images, so that a lab needs no outside registry.
// They are assembled from the host's programs and from upstream's Go sources, under upstream's names.
package images

import (
	"context"
	"fmt"
	"path/filepath"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// SearchPath is the PATH of every image.
const SearchPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Store returns the store that every instance of this Kubernetes version shares.
func Store(cache programs.Cache) registry.Store {
	return registry.Store(filepath.Join(cache.Dir, "images-"+cache.Version))
}

type image struct {
	name   string
	config registry.Config
	layers []registry.Layer
}

func on(layers ...registry.Layer) []registry.Layer { return layers }

func entrypoint(program string, cmd ...string) registry.Config {
	return registry.Config{Entrypoint: []string{program}, Cmd: cmd}
}

// Build stores the images that any cluster has, and with suite those that only upstream's e2e suite uses.
func Build(ctx context.Context, cache programs.Cache, suite bool) error {
	source, err := cache.KubernetesSource(ctx)
	if err != nil {
		return err
	}
	p := &parts{ctx: ctx, cache: cache, upstream: filepath.Join(source, "test/images")}
	const e2e = "e2e-test-images/"
	busybox, tools, coredns, agnhost := p.busybox(), p.tools(), p.program("coredns", "coredns"), p.agnhost()
	shell := registry.Config{Cmd: []string{"sh"}}
	all := []image{
		{"pause:3.10.1", registry.Config{Entrypoint: []string{"/pause"}, User: "65535:65535"}, on(p.program("pause", "pause"))},
		{"coredns/coredns:lab", entrypoint("/coredns"), on(coredns)},
		{"library/busybox:latest", shell, on(busybox)},
		{"private/busybox:latest", shell, on(busybox)},
		{e2e + "busybox:1.37.0-1", shell, on(busybox)},
		{e2e + "nonroot:1.4", registry.Config{Cmd: shell.Cmd, User: "1234"}, on(busybox)},
		{e2e + "agnhost:2.56", entrypoint("/agnhost", "pause"), on(busybox, tools, coredns, agnhost)},
	}
	serve := registry.Config{Cmd: []string{"/usr/sbin/nginx"}} // specs look for a process of that name
	page := registry.Layer{
		"usr/sbin/nginx":                      {Text: "#!/bin/sh\ntrap 'exit 0' TERM\nmkdir -p /var/run\necho $$ >/var/run/nginx.pid\nhttpd -f -h /usr/local/apache2/htdocs &\nwait\n"},
		"usr/local/apache2/htdocs/index.html": {Text: "<html><body><h1>It works!</h1></body></html>\n", Mode: 0o644},
	}
	for _, name := range []string{"httpd:2.4.38-4", "httpd:2.4.39-4", "nginx:1.14-4", "nginx:1.15-4"} {
		all = append(all, image{e2e + name, serve, on(busybox, tools, page)})
	}
	if suite {
		const regression = "regression-issue-74839"
		web := entrypoint("/agnhost", "test-webserver")
		// The specs of image volumes read this file of the real image's base.
		alpine := registry.Layer{"etc/os-release": {Text: "NAME=\"Stand-in for Alpine Linux\"\n", Mode: 0o644}}
		setuid := registry.Layer{"usr/local/bin/nnp": {Source: p.find("nonewprivs"), Mode: 0o6755}}
		all = append(all, []image{
			{"authenticated-image-pulling/alpine:3.7", shell, on(busybox)},
			{"k8s-authenticated-test/agnhost:2.6", entrypoint("/agnhost", "pause"), on(busybox, tools, coredns, agnhost)},
			{"build-image/distroless-iptables:v0.7.13", shell, on(busybox, p.hostPrograms("conntrack"))},
			{"etcd:3.6.4-0", registry.Config{Cmd: []string{"etcd"}}, on(busybox, p.program("etcd", "usr/local/bin/etcd"))},
			{e2e + "agnhost:2.54", entrypoint("/agnhost", "pause"), on(busybox, tools, coredns, agnhost)},
			{e2e + "glibc-dns-testing:2.1.1", shell, on(busybox, tools, coredns)},
			{e2e + "ipc-utils:1.3", shell, on(busybox, p.hostPrograms("ipcmk", "ipcs", "ipcrm"))},
			{e2e + "jessie-dnsutils:1.7", shell, on(busybox, tools, coredns)},
			{e2e + "kitten:1.7", web, on(busybox, tools, coredns, agnhost, p.upstreamFiles("kitten/html/*"), alpine)},
			{e2e + "nautilus:1.7", web, on(busybox, tools, coredns, agnhost, p.upstreamFiles("nautilus/html/*"))},
			{e2e + "nonewprivs:1.3", registry.Config{Cmd: []string{"nnp"}}, on(busybox, setuid)},
			{e2e + regression + ":1.2", entrypoint("/" + regression), on(p.program(regression, regression))},
			{e2e + "sample-apiserver:1.29.2", entrypoint("/sample-apiserver"), on(busybox, p.program("sample-apiserver", "sample-apiserver"))},
		}...)
	}
	if p.err != nil {
		return p.err
	}
	if all, err = withReleaseTags(all, source); err != nil {
		return err
	}
	for _, i := range all {
		if err := i.put(Store(cache)); err != nil {
			return fmt.Errorf("build image %s: %w", i.name, err)
		}
	}
	return nil
}

func (i image) put(store registry.Store) error {
	var blobs []registry.Blob
	for _, layer := range i.layers {
		blob, err := store.PutLayer(layer)
		if err != nil {
			return err
		}
		blobs = append(blobs, blob)
	}
	i.config.Env = []string{SearchPath}
	i.config.Labels = map[string]string{"lab.name": i.name} // so that each name has an image ID of its own
	_, err := store.Put(i.name, i.config, blobs)
	return err
}
