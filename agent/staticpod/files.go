package staticpod

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"keelson/internal/podspec"
	"keelson/internal/textfile"
)

// absence is how long a file must be gone to count as removed. Some editors
// save by moving the old file away and then making a new one.
const absence = 500 * time.Millisecond

// files reads the manifests in a folder, or in one file.
type files struct {
	path     string
	interval time.Duration
	parser   parser
	// known maps each file that has been seen to when it went missing, or to zero.
	known map[string]time.Time
}

func newFiles(o StaticOptions, recorded []entry) *files {
	f := &files{
		path: filepath.Clean(o.Path), interval: o.FileInterval, known: map[string]time.Time{},
		parser: parser{node: o.NodeName, source: podspec.SourceFile},
	}
	for _, e := range recorded {
		if e.Origin == f.path || filepath.Dir(e.Origin) == f.path {
			f.known[e.Origin] = time.Now().Add(-absence) // if it is missing, it went while Keelson was down
		}
	}
	return f
}

func (f *files) follow(ctx context.Context, send func([]reading)) {
	w, err := newWatch(ctx, f.path)
	if err != nil {
		slog.Warn("Cannot watch static pod manifests, so changes show only at each check", "path", f.path, "interval", f.interval, "err", err)
	}
	defer w.close()
	for ctx.Err() == nil {
		w.arm()
		readings := f.scan(w)
		// A change during the scan may have left half a file among the readings.
		if w.changed() {
			continue
		}
		pause := f.interval
		for i, r := range readings {
			if r.unsettled || w.isBeingWritten(r.origin) {
				readings[i] = reading{source: r.source, origin: r.origin, unsettled: true}
				pause = min(pause, absence)
			}
		}
		send(readings)
		w.wait(ctx, pause)
	}
}

// scan reads every manifest, in the order of their names.
func (f *files) scan(w *watch) []reading {
	var readings []reading
	add := func(r reading, origin string) {
		r.source, r.origin = podspec.SourceFile, origin
		readings = append(readings, r)
	}
	paths, listErr := f.list(w)
	present := sets.New[string]()
	for _, path := range paths {
		data, err := textfile.Read(path, maxManifestSize)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		present.Insert(path)
		f.known[path] = time.Time{}
		if err != nil {
			add(reading{err: err}, path)
		} else {
			r := f.parser.parse(path, data)
			r.changed = changedAt(path)
			add(r, path)
		}
	}
	if _, known := f.known[f.path]; listErr != nil && !known {
		add(reading{err: listErr}, f.path)
	}
	for path, since := range f.known {
		switch {
		case present.Has(path):
		case listErr != nil:
			add(reading{err: listErr}, path)
		case since.IsZero():
			f.known[path] = time.Now()
			fallthrough
		case time.Since(since) < absence:
			add(reading{unsettled: true}, path)
		default:
			delete(f.known, path)
		}
	}
	f.parser.keep(present)
	slices.SortFunc(readings, func(a, b reading) int { return strings.Compare(a.origin, b.origin) })
	return readings
}

// changedAt goes by the inodes of a file and of a link to it, since a copy may keep an old time of modification.
func changedAt(path string) time.Time {
	var file, link unix.Stat_t
	if unix.Stat(path, &file) != nil || unix.Lstat(path, &link) != nil {
		return time.Time{}
	}
	return time.Unix(0, max(file.Ctim.Nano(), link.Ctim.Nano()))
}

// list returns the paths of the manifests. A path that does not exist has none.
func (f *files) list(w *watch) ([]string, error) {
	info, err := os.Stat(f.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	case !info.IsDir():
		return []string{f.path}, nil
	}
	entries, err := os.ReadDir(f.path)
	if err != nil {
		return nil, err
	}
	var paths []string
	for _, e := range entries {
		path := filepath.Join(f.path, e.Name())
		if e.IsDir() || isIgnored(e.Name()) {
			continue
		}
		if e.Type() == fs.ModeSymlink {
			if target, err := os.Stat(path); err == nil && target.IsDir() {
				continue
			}
			w.add(path)
		}
		paths = append(paths, path)
	}
	return paths, nil
}

// isIgnored reports whether a file is hidden, or one that editors and package tools leave behind.
func isIgnored(name string) bool {
	const vimProbe = "4913"
	if strings.HasPrefix(name, ".") || strings.HasPrefix(name, "#") || strings.HasSuffix(name, "~") || name == vimProbe {
		return true
	}
	switch ext := strings.ToLower(filepath.Ext(name)); ext {
	case ".swp", ".swo", ".swx", ".bak", ".backup", ".old", ".orig", ".rej", ".save", ".tmp", ".rpmnew", ".rpmorig", ".rpmsave":
		return true
	default:
		return strings.HasPrefix(ext, ".dpkg-") || strings.HasPrefix(ext, ".ucf-")
	}
}
