package logs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

// keep runs a rotator that tracks the container, until the test ends.
func keep(t *testing.T, c *container, maxSize int64, links string) {
	r := NewRotator(c, maxSize, 5, time.Hour)
	r.Track("c1", c.path)
	r.measure(r.logs["c1"])
	var running sync.WaitGroup
	running.Go(func() { _ = r.Run(t.Context()) })
	running.Go(func() { _ = r.KeepLinks(t.Context(), links) })
	t.Cleanup(running.Wait)
}

// await gives up well before the rotator's slow timer would hide a missed event.
func await(t *testing.T, what string, met func() bool) {
	t.Helper()
	for end := time.Now().Add(resyncInterval * 3 / 4); !met(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func (c *container) writesToItsPath() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	open, _ := c.file.Stat()
	named, err := os.Stat(c.path)
	return err == nil && os.SameFile(open, named)
}

func TestRemovedLogIsRecreatedAndFollowed(t *testing.T) {
	up := filepath.Dir
	for name, take := range map[string]func(log string) error{
		"the file":               os.Remove,
		"the file, replaced":     func(log string) error { return errors.Join(os.WriteFile(log+"~", nil, 0o640), os.Rename(log+"~", log)) },
		"the container's folder": func(log string) error { return os.Rename(up(log), up(log)+"~") },
		"the pod's folder":       func(log string) error { return os.RemoveAll(up(up(log))) },
		"all pods' folder":       func(log string) error { return os.RemoveAll(up(up(up(log)))) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := newContainer(t)
			c.print(t, 1)
			upTo, _ := follow(t, c, NewReader(c))
			upTo(1)
			keep(t, c, 0, t.TempDir())
			must(t, take(c.path))
			await(t, "a new log", c.writesToItsPath)
			c.print(t, 1)
			upTo(2)
		})
	}
}

func TestNoFolderIsMadeForAContainerThatHasEnded(t *testing.T) {
	c := newContainer(t)
	c.exit()
	pod := filepath.Dir(filepath.Dir(c.path))
	must(t, os.RemoveAll(pod))
	if err := rotate(t.Context(), c, "c1", c.path, 5); err == nil {
		t.Error("no error")
	}
	if _, err := os.Lstat(pod); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the pod's folder is back: %v", err)
	}
}

func TestRemovedLinksAreRecreated(t *testing.T) {
	t.Parallel()
	c, links := &container{path: t.TempDir() + "/shop_web_u1/app/0.log"}, t.TempDir()+"/containers"
	link := links + "/web_shop_app-c1.log"
	linked := func() bool { target, _ := os.Readlink(link); return target == c.path }
	keep(t, c, 0, links)
	for _, path := range []string{link, links} {
		await(t, "the link", linked)
		must(t, os.RemoveAll(path))
	}
	await(t, "the link", linked)
}

func TestATailReachesIntoTheFileJustRotated(t *testing.T) {
	c := newContainer(t)
	c.print(t, 5)
	must(t, rotate(t.Context(), c, "c1", c.path, 5))
	for _, want := range []string{"3\n4\n5\n", "5\n6\n7\n", "7\n8\n9\n"} {
		log, err := NewReader(c).Open(t.Context(), "c1")
		must(t, err)
		var read strings.Builder
		must(t, log.Copy(t.Context(), &read, Options{TailLines: new(int64(3))}))
		log.Close()
		if tail, err := Tail(c.path, 3, 99); tail != want || read.String() != want {
			t.Errorf("Tail gives %q (%v) and a reader %q, want %q", tail, err, read.String(), want)
		}
		c.print(t, 2)
	}
}
