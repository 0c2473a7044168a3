package images

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"keelson/test/harness/lab/programs"
	"keelson/test/harness/lab/registry"
)

// parts describes layers, and gathers the errors on the way.
type parts struct {
	ctx      context.Context
	cache    programs.Cache
	upstream string // upstream's test/images
	err      error
}

func (p *parts) find(name string) string {
	path := p.cache.Find(name)
	if path == "" {
		p.err = errors.Join(p.err, fmt.Errorf("%s is not in %s", name, p.cache.Dir))
	}
	return path
}

// program is one of the cache's programs, at target.
func (p *parts) program(name, target string) registry.Layer {
	path := p.find(name)
	layer := p.libraries(path)
	layer[target] = registry.File{Source: path}
	return layer
}

// hostPrograms is some of the host's programs, in /usr/bin.
func (p *parts) hostPrograms(names ...string) registry.Layer {
	layer := registry.Layer{}
	var paths []string
	for _, name := range names {
		// The PATH may lead to other builds than Debian's.
		var path string
		var err error
		for _, dir := range []string{"/usr/bin/", "/bin/", "/usr/sbin/"} {
			if path, err = exec.LookPath(dir + name); err == nil {
				break
			}
		}
		p.err = errors.Join(p.err, err)
		layer["usr/bin/"+name] = registry.File{Source: path}
		paths = append(paths, path)
	}
	maps.Copy(layer, p.libraries(paths...))
	return layer
}

func (p *parts) libraries(paths ...string) registry.Layer {
	out, _ := exec.CommandContext(p.ctx, "ldd", paths...).Output() // it fails on a static program
	layer := registry.Layer{}
	for _, path := range librariesIn(out) {
		layer[path] = registry.File{Source: path}
	}
	return layer
}

// librariesIn returns the paths in the output of ldd.
func librariesIn(out []byte) (paths []string) {
	for _, match := range regexp.MustCompile(`(/\S+) \(0x`).FindAllSubmatch(out, -1) {
		paths = append(paths, string(match[1]))
	}
	return paths
}

// upstreamFiles is the files that match pattern, in the image's root.
func (p *parts) upstreamFiles(pattern string) registry.Layer {
	paths, _ := filepath.Glob(filepath.Join(p.upstream, pattern))
	if len(paths) == 0 {
		p.err = errors.Join(p.err, fmt.Errorf("nothing matches %s in %s", pattern, p.upstream))
	}
	layer := registry.Layer{}
	for _, path := range paths {
		layer[filepath.Base(path)] = registry.File{Source: path, Mode: 0o644}
	}
	return layer
}

const (
	users  = "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/home:/bin/false\n"
	groups = "root:x:0:\nnogroup:x:65534:\n"
)

// nmeter has the one format that upstream's specs use: the time of day, to the millisecond.
const nmeter = `#!/bin/bash
[ "$*" = "-d0 %3t" ] || { echo "nmeter: this stand-in takes only -d0 %3t" >&2; exit 1; }
now=$EPOCHREALTIME
printf '%(%T)T.%.3s\n' "${now%.*}" "${now#*.}"
`

// busybox is Debian's, with the applets that its build lacks.
func (p *parts) busybox() registry.Layer {
	layer := p.hostPrograms("bash", "printenv", "pgrep", "pkill")
	applets, err := exec.CommandContext(p.ctx, "/bin/busybox", "--list").Output()
	p.err = errors.Join(p.err, err)
	for _, applet := range strings.Fields(string(applets)) {
		layer["bin/"+applet] = registry.File{Link: "busybox"}
	}
	maps.Copy(layer, registry.Layer{
		"bin/busybox":       {Source: "/bin/busybox"},
		"bin/sh":            {Source: p.find("image-shell")},
		"bin/bash":          {Link: "../usr/bin/bash"},
		"bin/nmeter":        {Text: nmeter, Mode: 0o755},
		"usr/bin/env":       {Link: "../../bin/busybox"},
		"etc/passwd":        {Text: users, Mode: 0o644},
		"etc/group":         {Text: groups, Mode: 0o644},
		"etc/nsswitch.conf": {Text: "hosts: files dns\n", Mode: 0o644},
		"home":              {Dir: true},
		"root":              {Dir: true, Mode: 0o700},
		"tmp":               {Dir: true, Mode: 0o1777},
		"usr/sbin":          {Dir: true},
		"var/www":           {Dir: true},
	})
	return layer
}

// tools goes on top of busybox. It makes bash the shell, since Debian's ash prefers its applets to the PATH.
func (p *parts) tools() registry.Layer {
	layer := p.hostPrograms("curl", "dig", "getent", "ip", "nc", "nsenter", "nslookup", "ss", "wget")
	layer["bin/sh"] = registry.File{Link: "../usr/bin/bash"}
	return layer
}

func (p *parts) agnhost() registry.Layer {
	layer := p.upstreamFiles("agnhost/porter/localhost.*")
	maps.Copy(layer, p.fakeRegistry())
	maps.Copy(layer, registry.Layer{
		"agnhost":    {Source: p.find("agnhost")},
		"agnhost-2":  {Link: "agnhost"},
		"uploads":    {Dir: true},
		"etc/passwd": {Text: users + "user-defined-in-image:x:1000:1000::/home:/bin/sh\n", Mode: 0o644},
		"etc/group":  {Text: groups + "user-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n", Mode: 0o644},
	})
	return layer
}
