package staticpod

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"maps"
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

// removalDelay is how long a file must be missing to count as removed. Some editors save by moving the old file away
// and then creating a new one.
const removalDelay = 500 * time.Millisecond

// A fileSource reads the manifests in a folder, or in one file.
type fileSource struct {
	path     string
	interval time.Duration
	parser   parser
	// known maps each file that has been seen to the time when it went missing, or to zero if it is present.
	known map[string]time.Time
}

func newFileSource(o Options, recorded []entry) *fileSource {
	f := &fileSource{
		path: filepath.Clean(o.Path), interval: o.FileInterval, known: map[string]time.Time{},
		parser: parser{o.NodeName, podspec.SourceFile, map[string]parsed{}},
	}
	for _, e := range recorded {
		if e.Origin == f.path || filepath.Dir(e.Origin) == f.path {
			f.known[e.Origin] = time.Now().Add(-removalDelay) // If it is missing, it was removed while Keelson was down.
		}
	}
	return f
}

// run sends the results of a scan after each change and at each interval, until ctx ends.
func (f *fileSource) run(ctx context.Context, send func([]readResult)) {
	w, err := newWatcher(ctx, f.path)
	if err != nil {
		slog.Warn("Cannot watch static pod manifests, so changes show only at each check", "path", f.path, "interval", f.interval, "err", err)
	}
	defer w.close()
	for ctx.Err() == nil {
		w.beginScan()
		results := f.scan(w)
		// If a file changed during the scan, the results may include half of it.
		if w.changed() {
			continue
		}
		delay := f.interval
		for i, r := range results {
			if r.unsettled || w.isBeingWritten(r.origin) {
				results[i] = readResult{source: r.source, origin: r.origin, unsettled: true}
				delay = min(delay, removalDelay)
			}
		}
		// As on stock, deleting a manifest and writing it again restarts its pods, however short the gap.
		recreated := func(r readResult) bool { return r.usable() && w.unlinked.Has(r.origin) }
		if slices.ContainsFunc(results, recreated) {
			send(slices.DeleteFunc(slices.Clone(results), recreated))
		}
		maps.DeleteFunc(w.unlinked, func(path string, _ sets.Empty) bool {
			return !slices.ContainsFunc(results, func(r readResult) bool { return r.origin == path && r.unsettled })
		})
		send(results)
		w.wait(ctx, delay)
	}
}

// scan reads every manifest, in the order of their names.
func (f *fileSource) scan(w *watcher) []readResult {
	var results []readResult
	add := func(r readResult, origin string) {
		r.source, r.origin = podspec.SourceFile, origin
		results = append(results, r)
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
			add(readResult{err: err}, path)
		} else {
			r := f.parser.parse(path, data)
			r.changed = changedAt(path)
			add(r, path)
		}
	}
	if _, known := f.known[f.path]; listErr != nil && !known {
		add(readResult{err: listErr}, f.path)
	}
	for path, since := range f.known {
		switch {
		case present.Has(path):
		case listErr != nil:
			add(readResult{err: listErr}, path)
		case since.IsZero():
			f.known[path] = time.Now()
			fallthrough
		case time.Since(since) < removalDelay:
			add(readResult{unsettled: true}, path)
		default:
			delete(f.known, path)
		}
	}
	maps.DeleteFunc(f.parser.last, func(path string, _ parsed) bool { return !present.Has(path) })
	slices.SortFunc(results, func(a, b readResult) int { return strings.Compare(a.origin, b.origin) })
	return results
}

// changedAt returns the later ctime of a file and of a symlink to it. mtime would not do, since a copy may preserve it.
func changedAt(path string) time.Time {
	var file, link unix.Stat_t
	if unix.Stat(path, &file) != nil || unix.Lstat(path, &link) != nil {
		return time.Time{}
	}
	return time.Unix(0, max(file.Ctim.Nano(), link.Ctim.Nano()))
}

// list returns the paths of the manifests. A path that does not exist has none.
func (f *fileSource) list(w *watcher) ([]string, error) {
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
