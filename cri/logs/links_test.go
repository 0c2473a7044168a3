package logs

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

func podNamed(name string) *v1.Pod {
	return &v1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name}}
}

func wantNames(t *testing.T, dir, want string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	must(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	if got := strings.Join(names, " "); got != want {
		t.Errorf("%s holds %q, want %q", dir, got, want)
	}
}

func TestRemoveDeletesOneInstancesLinkAndFiles(t *testing.T) {
	c, links := newContainer(t), filepath.Join(t.TempDir(), "containers")
	for range 2 {
		must(t, rotate(t.Context(), c, "c1", c.path, 5))
		must(t, compressOld(c.path))
		must(t, Link(links, podNamed("web"), "app", "c1", c.path))
	}
	wantNames(t, links, "web_shop_app-c1.log")
	must(t, os.WriteFile(filepath.Join(filepath.Dir(c.path), "1.log"), nil, 0o640))
	for range 2 {
		must(t, Remove(links, "shop", "web", "app", "c1", c.path))
	}
	wantNames(t, links, "")
	wantNames(t, filepath.Dir(c.path), "1.log")
}

func TestTruncatedLinkNameBelongsToTheLatestInstance(t *testing.T) {
	links, first, second, pod := t.TempDir(), newLog(t, ""), newLog(t, ""), podNamed(strings.Repeat("p", 253))
	must(t, Link(links, pod, "app", "c1", first))
	must(t, Link(links, pod, "app", "c2", second))
	must(t, Remove(links, pod.Namespace, pod.Name, "app", "c1", first))
	if target, err := os.Readlink(filepath.Join(links, pod.Name[:251]+".log")); target != second {
		t.Errorf("the link leads to %q, %v", target, err)
	}
}

func TestOnlyDanglingLinksAreRemoved(t *testing.T) {
	links, live, gone, rotating := t.TempDir(), newLog(t, ""), newLog(t, ""), newLog(t, "")
	for id, path := range map[string]string{"live": live, "gone": gone, "rotating": rotating} {
		must(t, Link(links, podNamed("web"), "app", id, path))
	}
	must(t, os.Remove(gone))
	must(t, os.Rename(rotating, rotating+".20260102-030405"))
	must(t, RemoveDanglingLinks(links))
	wantNames(t, links, "web_shop_app-live.log web_shop_app-rotating.log")
}

func TestLinksAndPipesInALogsPathAreRefused(t *testing.T) {
	for levels, name := range []string{"file", "container folder", "pod folder"} {
		t.Run(name, func(t *testing.T) {
			path, other := newLog(t, ""), newLog(t, sample)
			from, to := path, other
			for range levels {
				from, to = filepath.Dir(from), filepath.Dir(to)
			}
			must(t, os.RemoveAll(from))
			must(t, os.Symlink(to, from))
			if got, err := Tail(path, 9, 99); err == nil {
				t.Errorf("Tail read %q", got)
			}
			if _, err := NewReader(&container{path: path}).Open(t.Context(), "c1"); err == nil {
				t.Error("Open followed the link")
			}
			must(t, Remove(t.TempDir(), "shop", "web", "app", "c1", path))
			wantNames(t, filepath.Dir(other), "0.log")
		})
	}
	path := newLog(t, "")
	must(t, os.Remove(path))
	must(t, syscall.Mkfifo(path, 0o600))
	if _, err := Tail(path, 9, 99); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("reading a pipe: %v", err)
	}
}
