package nodelog

import (
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"keelson/internal/gates"
	"keelson/internal/version"
)

// fakeJournalctl knows the units kubelet and chatty. It prints its arguments, or for chatty never stops.
const fakeJournalctl = `#!/bin/sh
case "$*" in
*--quiet*--unit=chatty) echo one ;;
*--unit=chatty*) exec cat /dev/zero ;;
*--unit=kubelet*) shift 3; printf '[%s]' "$@" ;;
esac
`

// logDir returns a folder of logs, beside a file that is no log.
func logDir(t *testing.T) string {
	dir := t.TempDir()
	for name, text := range map[string]string{"bin/journalctl": fakeJournalctl, "secret": "hidden", "log/audit/audit.log": "audited", "log/cron.log": "ran"} {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.Symlink("../secret", filepath.Join(dir, "log/link.log")); err != nil {
		t.Fatal(err)
	}
	t.Setenv("PATH", filepath.Join(dir, "bin")+":"+os.Getenv("PATH"))
	return filepath.Join(dir, "log")
}

func want(t *testing.T, h *Handler, target string, code int, fragment string) {
	t.Helper()
	reply := httptest.NewRecorder()
	h.ServeHTTP(reply, httptest.NewRequest(http.MethodGet, target, nil))
	if body := reply.Body.String(); reply.Code != code || !strings.Contains(body, fragment) || strings.Contains(body, "hidden") {
		t.Errorf("%s: %d %q; want %d with %q", target, reply.Code, body, code, fragment)
	}
}

func TestQueries(t *testing.T) {
	h := New(logDir(t), true, gates.Set{})
	for _, test := range []struct {
		target   string
		code     int
		fragment string
	}{
		{"/", 200, "cron.log"},
		{"/?query=kubelet&boot=-1&tailLines=3&sinceTime=1970-01-01T02:00:00%2B01:00&untilTime=1970-01-02T00:00:00Z&pattern=--all+$(x)", 200,
			"[--unit=kubelet][--since=@3600][--until=@86400][--lines=3][--boot=-1][--grep=--all $(x)]"},
		{"/?query=cron&query=kubelet&query=audit", 200, "[--unit=kubelet]ranaudited"},
		{"/?query=cron&tailLines=1", 200, "cannot be filtered"},
		{"/?query=none", 200, "log not found for none"},
		{"/?query=link", 200, "permission denied"},
		{"/?query=..", 200, "permission denied"},
		{"/?query=/cron.log", 200, "ran"},
		{"/?query=audit/audit.log", 200, "audited"},
		{"/?query=/link.log", 406, "no log"},
		{"/?query=../secret", 406, "no log"},
		{"/?query=/cron.log&boot=0", 406, "alone"},
		{"/?query=/cron.log&query=kubelet", 406, "alone"},
		{"/cron.log?query=kubelet", 406, "path not allowed"},
		{"/?query=kube*let", 406, "no service's name"},
		{"/?query=a+--all", 406, "no service's name"},
		{"/?query=a&query=b&query=c&query=d&query=e", 406, "at most 4"},
		{"/?query=a&boot=1", 406, "boot"},
		{"/?query=a&tailLines=100001", 406, "tailLines"},
		{"/?query=a&pattern=(", 406, "pattern"},
		{"/?query=a&pattern=%00", 406, "pattern"},
		{"/?query=a&sinceTime=2001-01-01T00:00:00Z&untilTime=2000-01-01T00:00:00Z", 406, "untilTime"},
		{"/?tailLines=1", 406, "required"},
		{"/?query=+", 400, "empty"},
		{"/?query=a&sinceTime=today", 400, "sinceTime"},
		{"/?query=a&boot=x", 400, "boot"},
	} {
		want(t, h, test.target, test.code, test.fragment)
	}
}

func TestQueriesNeedTheSettingAndTheGate(t *testing.T) {
	dir := logDir(t)
	want(t, New(dir, false, gates.Set{}), "/?query=kubelet", 200, "cron.log")
	off := New(dir, true, gates.Set{Current: version.NewCurrent(version.Oldest)})
	want(t, off, "/?query=kubelet", 405, "NodeLogQuery")
	want(t, off, "/cron.log", 200, "ran")
}

func TestEndlessOutputIsCutOffVisibly(t *testing.T) {
	h := New(logDir(t), true, gates.Set{})
	server := httptest.NewServer(h)
	defer server.Close()
	reply, err := server.Client().Get(server.URL + "/?query=chatty")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = reply.Body.Close() }()
	if n, err := io.Copy(io.Discard, reply.Body); err == nil || n > maxOutput {
		t.Errorf("read %d bytes, then %v", n, err)
	}
	for range maxQueries {
		h.running <- struct{}{}
	}
	want(t, h, "/?query=kubelet", 429, "running already")
}
