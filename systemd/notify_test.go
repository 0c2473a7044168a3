package systemd

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type half struct {
	mu     sync.Mutex
	status string
	stuck  error
}

func (h *half) set(status string, stuck error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.status, h.stuck = status, stuck
}

func (h *half) Healthy() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.stuck
}

func (h *half) Status() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.status
}

func TestSystemdHearsOfStartAndStop(t *testing.T) {
	path := filepath.Join(t.TempDir(), "n")
	socket, err := net.ListenPacket("unixgram", path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = socket.Close() }()
	if err := socket.SetReadDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	t.Setenv("NOTIFY_SOCKET", path)
	t.Setenv("WATCHDOG_USEC", "60000000")
	t.Setenv("WATCHDOG_PID", "")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	Supervise(ctx, &half{status: "Ready"}, &half{status: "a\nMAINPID=1"})
	for _, want := range []string{"READY=1", "STATUS=Ready; a MAINPID=1", "WATCHDOG=1", "STOPPING=1\n"} {
		buffer := make([]byte, 256)
		n, _, err := socket.ReadFrom(buffer)
		if got := string(buffer[:n]); err != nil || !strings.HasPrefix(got, want) {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestTheWatchdogIsFedOnlyWhileNoHalfIsStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		messages := make(chan string, 100)
		pods, proxy := &half{status: "Ready"}, &half{status: "serving"}
		go supervise(t.Context(), time.Minute, func(m string) { messages <- m }, []Half{pods, proxy})
		next := func(want ...string) {
			t.Helper()
			synctest.Wait()
			var got []string
			for len(messages) > 0 {
				got = append(got, <-messages)
			}
			if !slices.Equal(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		next("READY=1", "STATUS=Ready; serving", "WATCHDOG=1")
		pods.set("NotReady", nil)
		time.Sleep(statusInterval)
		next("STATUS=NotReady; serving", "WATCHDOG=1")
		proxy.set("serving", errors.New("a sync hangs"))
		time.Sleep(time.Minute)
		next("STATUS=Stuck: a sync hangs")
		proxy.set("serving", nil)
		time.Sleep(statusInterval)
		next("STATUS=NotReady; serving", "WATCHDOG=1")
	})
}
