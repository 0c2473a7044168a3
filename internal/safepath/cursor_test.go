package safepath

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// nest makes directories one in another, each with a file beside it.
func nest(t *testing.T, root, name string, depth int) {
	dir, err := unix.Open(root, unix.O_DIRECTORY, 0)
	must(t, err)
	for i := range depth {
		must(t, errors.Join(unix.Mknodat(dir, "file"+strconv.Itoa(i), unix.S_IFREG|0o600, 0), unix.Mkdirat(dir, name, 0o700)))
		below, err := unix.Openat(dir, name, unix.O_DIRECTORY, 0)
		must(t, errors.Join(err, unix.Close(dir)))
		dir = below
	}
	must(t, unix.Close(dir))
}

// A gauge is a context that notes the most that the process held when it was consulted.
type gauge struct {
	context.Context
	calls, descriptors int
	heap               uint64
}

func (g *gauge) Err() error {
	if g.calls++; g.calls%1500 == 1 {
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		open, _ := os.ReadDir("/proc/self/fd")
		g.descriptors, g.heap = max(g.descriptors, len(open)), max(g.heap, memory.HeapAlloc)
	}
	return g.Context.Err()
}

func TestADeepTreeIsWalkedAndRemovedWithBoundedResources(t *testing.T) {
	const depth = 2500
	root := t.TempDir()
	nest(t, root, strings.Repeat("d", 255), depth)
	rest, peak := &gauge{Context: t.Context()}, &gauge{Context: t.Context()}
	must(t, rest.Err())
	var seen int
	must(t, Walk(peak, root, func(*os.File, fs.FileInfo) error { seen++; return nil }))
	must(t, RemoveAll(peak, root))
	if _, err := os.Lstat(root); seen != 2*depth+1 || !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("visited %d of %d files, and after the removal the root has the error %v", seen, 2*depth+1, err)
	}
	if peak.descriptors > rest.descriptors+2*maxOpenDirs || peak.heap > rest.heap+1<<20 {
		t.Errorf("descriptors went from %d to %d, and the heap from %d to %d bytes", rest.descriptors, peak.descriptors, rest.heap, peak.heap)
	}
}

func TestAWideFolderOfDeepOnesIsVisitedOnce(t *testing.T) {
	root := t.TempDir()
	const width = 150
	for i := range width {
		must(t, os.MkdirAll(root+"/wide/"+strings.Repeat("0", 50)+strconv.Itoa(i)+strings.Repeat("/d", 2*maxOpenDirs), 0o700))
	}
	var seen int
	must(t, Walk(t.Context(), root, func(*os.File, fs.FileInfo) error { seen++; return nil }))
	if want := width*(1+2*maxOpenDirs) + 2; seen != want {
		t.Errorf("visited %d folders, want %d", seen, want)
	}
}

// mover is a context that moves a directory at one step of a walk or a removal.
type mover struct {
	context.Context
	step     int
	from, to string
}

func (m *mover) Err() error {
	if m.step--; m.step == 0 {
		_ = os.Rename(m.from, m.to) // A removal may have been there already.
	}
	return m.Context.Err()
}

func TestAFolderMovedAtAnyStepLeadsNowhereElseAndHidesNothingBesideIt(t *testing.T) {
	const depth = 3 * maxOpenDirs
	for _, to := range []string{"/volume/up", "/outside/away"} {
		for step := 1; step < 4*depth; step += 5 {
			base := t.TempDir()
			volume := base + "/volume"
			must(t, errors.Join(os.Mkdir(volume, 0o700), os.MkdirAll(base+"/outside/foreign", 0o700), os.Mkdir(base+"/foreign", 0o700)))
			nest(t, volume, "d", depth)
			move := func() context.Context { return &mover{t.Context(), step, volume + "/d/d/d/d", base + to} }
			seen := map[string]int{}
			must(t, Walk(move(), volume, func(_ *os.File, info fs.FileInfo) error { seen[info.Name()]++; return nil }))
			if seen["foreign"] > 0 || seen["file0"] != 1 || seen["file1"] != 1 || seen["file2"] != 1 || seen["file3"] != 1 {
				t.Fatalf("with a move to %s at step %d, the walk visited %v", to, step, seen)
			}
			_ = os.Rename(base+to, volume+"/d/d/d/d") // The walk may have ended before the move.
			must(t, RemoveAll(move(), volume))
			must(t, errors.Join(os.Remove(base+"/foreign"), os.Remove(base+"/outside/foreign")))
		}
	}
}
