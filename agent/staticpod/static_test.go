package staticpod

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"

	"keelson/internal/podspec"
)

const (
	kubeletUID = types.UID("0123456789abcdef0123456789abcdef")
	broken     = "kind: [Pod"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func version(tag string) string { return strings.Replace(web, "nginx:1", "nginx:"+tag, 1) }

// A fixture reads manifests from a folder, with checks so rare that only inotify can explain a change.
type fixture struct {
	*Manifests
	t       *testing.T
	options Options
	sets    chan []*v1.Pod
	stop    func()
}

func newFixture(t *testing.T) *fixture {
	dir := filepath.Join(t.TempDir(), "manifests")
	must(t, os.Mkdir(dir, 0o755))
	return &fixture{t: t, stop: func() {}, options: Options{NodeName: "node1", Path: dir, RootDir: t.TempDir(), FileInterval: time.Hour}}
}

// start (re)starts the fixture, with running sandboxes of web that have these UIDs, and returns the first set.
func (r *fixture) start(running ...types.UID) []*v1.Pod {
	r.t.Helper()
	r.stop()
	r.options.ListSandboxes = func(context.Context) (all []*rt.PodSandbox, _ error) {
		for _, uid := range running {
			all = append(all, &rt.PodSandbox{
				Metadata:    &rt.PodSandboxMetadata{Namespace: "default", Name: "web-node1", Uid: string(uid)},
				Annotations: map[string]string{podspec.SourceAnnotation: podspec.SourceFile}, State: rt.PodSandboxState_SANDBOX_READY,
			})
		}
		return all, nil
	}
	sets := make(chan []*v1.Pod, 100)
	static := NewManifests(r.options, func(pods []*v1.Pod) { sets <- pods })
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- static.Run(ctx) }()
	r.Manifests, r.sets, r.stop = static, sets, sync.OnceFunc(func() { cancel(); must(r.t, <-done) })
	r.t.Cleanup(r.stop)
	return r.next()
}

func (r *fixture) next() []*v1.Pod {
	r.t.Helper()
	select {
	case pods := <-r.sets:
		return pods
	case <-time.After(time.Minute):
		r.t.Fatal("no change was reported")
		return nil
	}
}

func (r *fixture) path(name string) string { return filepath.Join(r.options.Path, name) }

func (r *fixture) write(name, text string) {
	r.t.Helper()
	must(r.t, os.WriteFile(r.path(name), []byte(text), 0o600))
}

func (r *fixture) expect(pods []*v1.Pod, want string) {
	r.t.Helper()
	var images []string
	for _, pod := range pods {
		images = append(images, pod.Spec.Containers[0].Image)
	}
	if got := strings.Join(images, " "); got != want {
		r.t.Fatalf("got pods with images %q, want %q", got, want)
	}
}

func TestNoSourceMeansNoPodsAtOnce(t *testing.T) {
	r := newFixture(t)
	r.options.Path = ""
	r.expect(r.start(), "")
}

func TestFolderIsFollowed(t *testing.T) {
	r := newFixture(t)
	must(t, os.Remove(r.options.Path))
	r.expect(r.start(), "")
	must(t, os.Mkdir(r.options.Path, 0o755))
	for _, name := range []string{".web.yaml.swp", "web.yaml~", "#web.yaml#", "web.yaml.bak", "web.yaml.dpkg-old"} {
		r.write(name, version("stray"))
	}
	r.write("web.yaml", web)
	pods := r.next()
	r.expect(pods, "nginx:1")
	if a := pods[0].Annotations; a[podspec.HashAnnotation] != string(pods[0].UID) || seenAt(pods[0]).IsZero() || !podspec.IsStatic(pods[0]) {
		t.Errorf("annotations: %v", a)
	}
	r.write("web.yaml", version("2"))
	r.expect(r.next(), "nginx:2")
	must(t, os.Remove(r.path("web.yaml")))
	r.expect(r.next(), "")
}

func TestOneFileIsFollowedThroughALink(t *testing.T) {
	r := newFixture(t)
	target := filepath.Join(t.TempDir(), "real")
	must(t, os.WriteFile(target, []byte(web), 0o600))
	link := r.path("web.yaml")
	must(t, os.Symlink(target, link))
	for i, path := range []string{r.options.Path, link} {
		r.options.Path = path
		must(t, os.WriteFile(target, []byte(web), 0o600))
		r.expect(r.start(), "nginx:1")
		tag := string(rune('a' + i))
		must(t, os.WriteFile(target, []byte(version(tag)), 0o600))
		r.expect(r.next(), "nginx:"+tag)
		r.stop()
	}
}

func TestHalfWrittenFileIsNotUsedEvenIfValid(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	r.start()
	file, err := os.Create(r.path("web.yaml"))
	must(t, err)
	_, err = file.WriteString(version("2"))
	must(t, err)
	r.write("x.yaml", strings.Replace(version("other"), "web", "x", 1)) // forces a scan
	r.expect(r.next(), "nginx:1 nginx:other")
	must(t, file.Close())
	r.expect(r.next(), "nginx:2 nginx:other")
}

func TestFileThatComesStraightBackWasNotRemoved(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	f, w := newFileSource(r.options, nil), &watcher{}
	f.scan(w)
	must(t, os.Rename(r.path("web.yaml"), r.path("web.yaml~")))
	if got := f.scan(w); len(got) != 1 || !got[0].unsettled {
		t.Errorf("got %+v, want one unsettled result", got)
	}
}

func TestOnlyAManifestThatWasDeletedAndWrittenAgainRestartsItsPod(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	uid := r.start()[0].UID
	must(t, os.Remove(r.path("web.yaml")))
	r.write("web.yaml", web)
	r.expect(r.next(), "")
	if pods := r.next(); len(pods) != 1 || pods[0].UID != uid {
		t.Fatalf("got %v, want the pod back with UID %s", pods, uid)
	}

	// Editors move the old file away, or move a new one over it.
	must(t, os.Rename(r.path("web.yaml"), r.path("web.yaml~")))
	r.write("web.yaml", web)
	must(t, os.Remove(r.path("web.yaml~")))
	r.write("web.yaml.tmp", web)
	must(t, os.Rename(r.path("web.yaml.tmp"), r.path("web.yaml")))
	r.write("x.yaml", strings.Replace(version("other"), "web", "x", 1))
	r.expect(r.next(), "nginx:1 nginx:other")

	must(t, os.Remove(r.path("web.yaml")))
	r.write("web.yaml", broken)
	r.expect(r.next(), "nginx:1 nginx:other")
}

func TestBrokenEditKeepsTheLastGoodPodOverARestart(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	uid := r.start()[0].UID
	r.write("web.yaml", broken)
	for _, pods := range [][]*v1.Pod{r.next(), r.start(uid)} {
		r.expect(pods, "nginx:1")
		if pods[0].UID != uid || !r.Holds("default", "web-node1") {
			t.Fatalf("UID %s, want %s, and held", pods[0].UID, uid)
		}
	}
	r.write("web.yaml", version("2"))
	r.expect(r.next(), "nginx:2")
	if r.Holds("default", "web-node1") {
		t.Error("still held")
	}
}

func TestManifestRemovedWhileDownIsGoneAtOnce(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	r.write("README", broken)
	uid := r.start()[0].UID
	r.stop()
	must(t, os.Remove(r.path("web.yaml")))
	r.expect(r.start(uid), "")
	if r.Holds("default", "web-node1") {
		t.Error("an unrelated broken file holds the pod")
	}
}

func TestManifestBrokenAtTakeoverHoldsItsSandbox(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", broken)
	r.expect(r.start(kubeletUID), "")
	if !r.Holds("default", "web-node1") || r.Holds("default", "other") {
		t.Fatal("wrong pods are held")
	}
	r.write("web.yaml", web)
	if pods := r.next(); pods[0].UID == kubeletUID || r.Holds("default", "web-node1") {
		t.Error("mending the file did not count as an edit")
	}
}

func TestTakeoverKeepsTheKubeletsUIDUntilAnEdit(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	for step, pods := range [][]*v1.Pod{r.start(kubeletUID), r.start(kubeletUID), r.start()} {
		if pods[0].UID != kubeletUID || pods[0].Annotations[podspec.HashAnnotation] != string(kubeletUID) {
			t.Fatalf("start %d: UID %s", step, pods[0].UID)
		}
	}
	r.stop()
	r.write("web.yaml", version("2"))
	// The second start stands for a crash before the old sandbox was stopped.
	for step, pods := range [][]*v1.Pod{r.start(kubeletUID), r.start(kubeletUID)} {
		if !isOwnUID(pods[0].UID) {
			t.Fatalf("start %d after the edit: UID %s", step, pods[0].UID)
		}
	}
}

func TestAnEditMadeAfterTheKubeletStoppedIsFoundByItsMirrorPod(t *testing.T) {
	for _, edited := range []bool{false, true} {
		r := newFixture(t)
		r.write("web.yaml", version("2"))
		r.options.DryRunMirror = func(_ context.Context, pod *v1.Pod) (*v1.Pod, error) {
			mirror := mirrorOf(pod, &v1.Node{}).DeepCopy()
			mirror.Spec.Containers[0].ImagePullPolicy, mirror.Annotations["admitted-by"] = v1.PullAlways, "a webhook"
			return mirror, nil
		}
		mirror, err := r.options.DryRunMirror(t.Context(), r.start(kubeletUID)[0])
		must(t, err)
		if edited {
			mirror.Spec.Containers[0].Args = []string{"--removed-since"}
		}
		r.start(kubeletUID) // the doubt outlives a restart
		r.SetMirrors([]*v1.Pod{mirror})
		r.write("other.yaml", strings.Replace(web, "name: web", "name: other", 1))
		pods := r.next()
		for len(pods) < 2 {
			pods = r.next()
		}
		for _, pods := range [][]*v1.Pod{pods, r.start(kubeletUID)} {
			if replaced := pods[1].UID != kubeletUID; replaced != edited {
				t.Errorf("edited = %v, and the UID is %s", edited, pods[1].UID)
			}
		}
	}
}

func TestDamagedCheckpointHidesNoEdit(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	old := r.start()[0].UID
	r.stop()
	r.write("web.yaml", version("2"))
	must(t, os.WriteFile(filepath.Join(r.options.RootDir, checkpointFile), []byte("{"), 0o600))
	if r.start(old)[0].UID == old {
		t.Error("the edited pod kept its UID")
	}
}

func TestCopyOfAManifestDoesNotDisplaceIt(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	r.start()
	r.stop()
	r.write("copy.yaml", version("copy"))
	r.expect(r.start(), "nginx:1")
	must(t, os.Remove(r.path("web.yaml")))
	r.expect(r.next(), "nginx:copy")
}

func TestURLIsFollowedAndItsFailuresChangeNothing(t *testing.T) {
	var reply atomic.Pointer[string]
	reply.Store(new(web))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if text := reply.Load(); text == nil || request.Header.Get("X-Key") != "k" {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			_, _ = w.Write([]byte(*text))
		}
	}))
	t.Cleanup(server.Close)
	r := newFixture(t)
	r.options.URL, r.options.URLInterval, r.options.Header = server.URL, time.Millisecond, http.Header{"x-key": {"k"}}
	pods := r.start()
	r.expect(pods, "nginx:1")
	if pods[0].Annotations[podspec.SourceAnnotation] != podspec.SourceHTTP || len(pods[0].Spec.Tolerations) > 0 {
		t.Errorf("got %v", pods[0])
	}
	reply.Store(nil)
	r.expect(r.next(), "nginx:1")
	reply.Store(new(""))
	r.expect(r.next(), "")
}

func TestOversizedFileIsRefused(t *testing.T) {
	r := newFixture(t)
	r.write("web.yaml", web)
	must(t, os.Truncate(r.path("web.yaml"), maxManifestSize+1))
	if got := newFileSource(r.options, nil).scan(&watcher{}); len(got) != 1 || got[0].err == nil || !strings.Contains(got[0].err.Error(), "limit") {
		t.Errorf("got %+v", got)
	}
}
