package safepath

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// linkedOut returns a directory with symlinks to another, which holds one file.
func linkedOut(t *testing.T) (inside, outside string) {
	base := t.TempDir()
	inside, outside = filepath.Join(base, "inside"), filepath.Join(base, "outside")
	must(t, errors.Join(
		os.Mkdir(inside, 0o755), os.Mkdir(outside, 0o755), os.WriteFile(outside+"/file", nil, 0o600),
		os.Symlink(outside, inside+"/absolute"), os.Symlink("../outside", inside+"/relative"),
	))
	return inside, outside
}

func TestNothingIsOpenedOrMadeThroughALinkThatLeadsOut(t *testing.T) {
	inside, outside := linkedOut(t)
	root, err := OpenRoot(inside)
	must(t, err)
	defer discard(root)
	for _, link := range []string{"absolute", "relative"} {
		if _, err := Open(root, link+"/file"); !errors.Is(err, ErrEscapes) {
			t.Errorf("Open through %s: %v", link, err)
		}
		if err := MkdirAll(root.Name(), link+"/new", 0o755); !errors.Is(err, ErrEscapes) {
			t.Errorf("MkdirAll through %s: %v", link, err)
		}
	}
	if entries, _ := os.ReadDir(outside); len(entries) != 1 {
		t.Errorf("outside now holds %v", entries)
	}
}

func TestWalkFollowsNoLinkAndEndsAtTheRoot(t *testing.T) {
	inside, _ := linkedOut(t)
	var seen []string
	must(t, Walk(t.Context(), inside, func(file *os.File, _ fs.FileInfo) error {
		seen = append(seen, filepath.Base(Path(file)))
		return nil
	}))
	slices.Sort(seen[:len(seen)-1])
	if want := []string{"absolute", "relative", "inside"}; !slices.Equal(seen, want) {
		t.Errorf("visited %v, want %v", seen, want)
	}
}

func TestRemoveAllClearsDeepAndWideTreesAndFollowsNoLink(t *testing.T) {
	inside, outside := linkedOut(t)
	deep := inside
	for range 300 {
		deep += "/d"
	}
	must(t, os.MkdirAll(deep, 0o755))
	for i := range 1000 {
		must(t, os.WriteFile(inside+"/"+strconv.Itoa(i), nil, 0o600))
	}
	for range 2 {
		must(t, RemoveAll(t.Context(), inside))
	}
	if _, err := os.Lstat(inside); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the tree remains: %v", err)
	}
	_, err := os.Stat(outside + "/file")
	must(t, err)
}
