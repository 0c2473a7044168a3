package plugins

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"keelson/internal/inotify"
)

// A recorder is a Handler that records its calls and the statuses that plugins receive.
type recorder struct {
	lines    chan string
	refusals atomic.Int32
}

func (d *recorder) Register(_ context.Context, name, _ string, _ []string) error {
	if d.refusals.Add(-1) >= 0 {
		return errors.New("not yet")
	}
	d.lines <- "register " + name
	return nil
}

func (d *recorder) Deregister(name, _ string) { d.lines <- "deregister " + name }

func (d *recorder) want(t *testing.T, lines ...string) {
	t.Helper()
	for _, want := range lines {
		if got := <-d.lines; got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	}
}

type plugin struct {
	registration.UnimplementedRegistrationServer
	name     string
	recorder *recorder
}

func (p plugin) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.CSIPlugin, Name: p.name}, nil
}

func (p plugin) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	p.recorder.lines <- "told " + p.name + " " + status.GetError()
	return &registration.RegistrationStatusResponse{}, nil
}

func TestAPluginIsRegisteredWhileItsSocketExists(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	d := &recorder{lines: make(chan string, 16)}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	serve := func(name, path string) {
		must(os.MkdirAll(filepath.Dir(path), 0o750))
		listener, err := net.Listen("unix", path)
		must(err)
		server := grpc.NewServer()
		registration.RegisterRegistrationServer(server, plugin{name: name, recorder: d})
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
	}

	serve("early", "registry/a.sock")
	d.refusals.Store(1)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	stopped := make(chan error)
	go func() { stopped <- New("registry", map[string]Handler{registration.CSIPlugin: d}).Run(ctx) }()
	d.want(t, "told early not yet", "register early", "told early ")

	serve("upgraded", "registry/.hidden")
	must(os.Rename("registry/.hidden", "registry/a.sock"))
	d.want(t, "deregister early", "register upgraded", "told upgraded ")

	serve("nested", "registry/vendor/b.sock")
	d.want(t, "register nested", "told nested ")
	must(os.RemoveAll("registry/vendor"))
	d.want(t, "deregister nested")

	must(os.Rename("registry", "aside"))
	d.want(t, "deregister upgraded")
	serve("anew", "registry/c.sock")
	d.want(t, "register anew", "told anew ")

	stop()
	must(<-stopped)
	if len(d.lines) > 0 {
		t.Errorf("stopping the agent led to %q", <-d.lines)
	}
}

func TestTheFolderIsPolledOnlyIfInotifyCannotFollowIt(t *testing.T) {
	watcher := &inotify.Watcher[struct{}]{}
	if err := watcher.Open(func(struct{}) {}); err != nil {
		t.Fatal(err)
	}
	defer watcher.Close()
	r := New(filepath.Join(t.TempDir(), "registry"), nil)
	if _, mustPoll := r.scan(watcher); mustPoll {
		t.Error("a plain folder is polled")
	}
	if err := os.Symlink("../elsewhere.sock", filepath.Join(r.dir, "link.sock")); err != nil {
		t.Fatal(err)
	}
	if _, mustPoll := r.scan(watcher); !mustPoll {
		t.Error("a link to a socket that may appear elsewhere is not polled")
	}
}
