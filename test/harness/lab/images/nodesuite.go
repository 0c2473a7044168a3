package images

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// BusyboxByDigest is the name under which the lab's registry has what the node suite asks for by a public digest.
const BusyboxByDigest = "e2e-test-images/busybox:by-digest"

// BuildNodeSuite stores the images that only upstream's node suite uses. It returns the name that the suite has for
// BusyboxByDigest: no registry can serve other content under a digest, so a node must be given that name itself.
func BuildNodeSuite(ctx context.Context, cache programs.Cache) (string, error) {
	source, err := cache.KubernetesSource(ctx)
	if err != nil {
		return "", err
	}
	p := &parts{ctx: ctx, cache: cache}
	busybox, shell := p.busybox(), registry.Config{Cmd: []string{"sh"}}
	all := []image{
		{BusyboxByDigest, shell, on(busybox)},
		{"e2e-test-images/busybox:1.36.1-1", shell, on(busybox)},
		p.sampleDevicePlugin(),
		// A spec counts on the removal of unused images to free over 10,000 inodes.
		{"e2e-test-images/perl:5.26", shell, on(busybox, emptyFiles("usr/share/perl", 15_000))},
	}
	// The suite pulls these before it starts. Only specs that cannot run in the lab would use them.
	for _, name := range []string{
		"cadvisor/cadvisor:v0.47.2", "nfvpe/sriov-device-plugin:v3.1", "node-problem-detector/node-problem-detector:v1.35.2",
		"e2e-test-images/node-perf/npb-ep:1.6.0", "e2e-test-images/node-perf/npb-is:1.7.0", "e2e-test-images/node-perf/pytorch-wide-deep:1.0.0",
		"e2e-test-images/volume/nfs:1.6.0",
	} {
		all = append(all, image{name, shell, on(busybox)})
	}
	if p.err != nil {
		return "", p.err
	}
	for _, i := range all {
		if err := i.put(Store(cache)); err != nil {
			return "", fmt.Errorf("build image %s: %w", i.name, err)
		}
	}
	list, err := os.ReadFile(filepath.Join(source, "test/e2e_node/image_list.go"))
	return string(regexp.MustCompile(`[\w./-]+/busybox@sha256:\w+`).Find(list)), err
}

func emptyFiles(folder string, count int) registry.Layer {
	layer := registry.Layer{}
	for i := range count {
		layer[fmt.Sprint(folder, "/", i)] = registry.File{}
	}
	return layer
}
